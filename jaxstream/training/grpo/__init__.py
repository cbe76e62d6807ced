"""Learning from rewards with GRPO: a second objective for the same loop."""
