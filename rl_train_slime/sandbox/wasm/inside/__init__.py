"""What runs only in WebAssembly. Importing these modules there prepares the snapshot that each instance starts from."""
