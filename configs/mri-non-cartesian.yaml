# Radial, spiral or any other trajectory. An ISMRMRD file stores its own; for other formats, add
# --operator.trajectory traj.cfl
input: scan.mrd # replace it, or pass --input
output: out/mri-non-cartesian
operator: NonCartesianMRIScan # derives the image shape and the coil maps from the input
