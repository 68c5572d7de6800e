"""What looks at the running program from the side: its stacks, its settings, its resources."""
