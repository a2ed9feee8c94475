"""What is done with a run beside training it: play, plot and export."""
