# Single-coil MRI, simulated from a fully sampled brain scan (Uecker, Lustig et al.).
images: data:mri_brain/full.cfl
from_kspace: true
output: out/mri-lines
problems:
  quarter: {sigma: 1, operator: {class_path: RandomLinesMRI, init_args: {share: 0.25}}}
  half: {sigma: 1, operator: {class_path: RandomLinesMRI, init_args: {share: 0.5}}}
methods:
  Zero filling: {model: {rule: LeastSquares}}
  TV: {}
  TV, oracle: {model: {rule: Oracle}}
