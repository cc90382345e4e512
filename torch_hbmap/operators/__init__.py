"""Linear maps: measurement operators A and the transforms Ψ that priors act on."""

from torch_hbmap.operators.algebra import Composition, Identity, Operator
from torch_hbmap.operators.ct.divergent import ConeBeam, FanBeam
from torch_hbmap.operators.ct.radon import Radon
from torch_hbmap.operators.function import FunctionOperator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.matrix import Matrix
from torch_hbmap.operators.measurement.block_sensing import BlockSensing
from torch_hbmap.operators.measurement.blur import Blur
from torch_hbmap.operators.measurement.demosaicing import Demosaic
from torch_hbmap.operators.measurement.downsampling import Downsample
from torch_hbmap.operators.measurement.inpainting import Inpainting
from torch_hbmap.operators.measurement.sensing import CompressiveSensing
from torch_hbmap.operators.mri.cartesian import MRI
from torch_hbmap.operators.mri.non_cartesian import NonCartesianMRI
from torch_hbmap.operators.transforms.difference import FiniteDifference
from torch_hbmap.operators.transforms.directional import DirectionalWavelet
from torch_hbmap.operators.transforms.filter_bank import FilterBank
from torch_hbmap.operators.transforms.frames import LocalDCT, UndecimatedWavelet
from torch_hbmap.operators.transforms.wavelet import Wavelet

__all__ = [
    "MRI",
    "BlockSensing",
    "Blur",
    "Composition",
    "CompressiveSensing",
    "ConeBeam",
    "Demosaic",
    "DirectionalWavelet",
    "Downsample",
    "FanBeam",
    "FilterBank",
    "FiniteDifference",
    "FunctionOperator",
    "Gram",
    "Identity",
    "Inpainting",
    "LocalDCT",
    "Matrix",
    "NonCartesianMRI",
    "Operator",
    "Radon",
    "UndecimatedWavelet",
    "Wavelet",
]
