"${on_head[@]}" "${python[@]}" -m rl_train_slime "${launch[@]}" &
await
