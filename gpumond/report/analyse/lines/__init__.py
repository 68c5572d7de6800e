"""From stack samples to the lines that hold a step up."""
