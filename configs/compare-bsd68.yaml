# Gaussian denoising of BSD68 (Martin et al.).
images: data:bsd68
output: out/bsd68
problems:
  noise: {sigma: [15, 25, 50]}
methods:
  TV: {}
  TV, blind: {knows_sigma: false}
  TV, oracle: {model: {rule: Oracle}}
