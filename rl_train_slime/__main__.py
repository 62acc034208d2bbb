from rl_train_slime.cli import main

main()
