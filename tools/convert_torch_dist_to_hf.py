"""Usage: python tools/convert_torch_dist_to_hf.py --input-dir DIR --output-dir DIR [--origin-hf-dir ID_OR_PATH]"""

from rl_train_command import run

if __name__ == "__main__":
    run("export")
