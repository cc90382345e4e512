# Block compressive sensing of Set11 (Kulkarni et al.), with the matrices of ISTA-Net.
images: data:set11
output: out/set11
score: {clip: true}
problems:
  ratio-10:
    sigma: 0
    operator: {class_path: BlockSensing, init_args: {matrix: "data:set11_phi/phi_0_10_1089.mat"}}
  ratio-30:
    sigma: 0
    operator: {class_path: BlockSensing, init_args: {matrix: "data:set11_phi/phi_0_30_1089.mat"}}
  ratio-40:
    sigma: 0
    operator: {class_path: BlockSensing, init_args: {matrix: "data:set11_phi/phi_0_40_1089.mat"}}
methods:
  TV: {}
  Local DCT:
    model:
      prior: {class_path: L1, init_args: {transform: LocalDCT}}
