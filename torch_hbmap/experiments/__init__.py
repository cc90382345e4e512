"""What the commands do: jobs and their outputs, simulation, scoring, training and plots."""
