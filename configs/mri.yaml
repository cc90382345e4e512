# Eight coils at a quarter of the samples, from Uecker, Lustig et al.
input: data:mri_brain/und2x2.cfl
output: out/mri
operator: MRIScan # derives the mask and the coil maps from the input
