"""`GaudiTrainer`: the one loop for any transformers model, in the form that optimum-habana's users write."""
