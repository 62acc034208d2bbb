"""Usage: python tools/convert_hf_to_torch_dist.py --hf-checkpoint ID_OR_PATH --save DIR [--force] [--verify]"""

from rl_train_command import run

if __name__ == "__main__":
    run("convert")
