"""From a `Task` to trained weights: updates, the step, the loop and evaluation."""
