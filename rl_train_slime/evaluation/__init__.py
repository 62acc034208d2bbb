"""Figures that say how a run is doing."""
