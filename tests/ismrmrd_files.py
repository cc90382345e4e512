"""ISMRMRD files, written by the format's reference library."""

import ismrmrd
import numpy as np
from ismrmrd import xsd


def create_readout(samples, *flags, trajectory=None, center_sample=None, **counters):
    coordinates = None if trajectory is None else np.ascontiguousarray(trajectory, np.float32)
    readout = ismrmrd.Acquisition.from_array(np.ascontiguousarray(samples, "c8"), coordinates)
    readout.center_sample = samples.shape[1] // 2 if center_sample is None else center_sample
    for flag in flags:
        readout.set_flag(flag)
    for name, value in counters.items():
        setattr(readout.idx, name, value)
    return readout


def write_ismrmrd(path, readouts, shape, oversampling=1, kind="cartesian", centre=None, mode=None):
    """Write a scan with voxels of 2 mm along x and y and 5 mm along z. `shape` is `(z, y, x)`."""

    def create_space(depth, height, width):
        return xsd.encodingSpaceType(
            matrixSize=xsd.matrixSizeType(x=width, y=height, z=depth),
            fieldOfView_mm=xsd.fieldOfViewMm(x=2.0 * width, y=2.0 * height, z=5.0 * depth),
        )

    lines = xsd.limitType(maximum=shape[1] - 1, center=shape[1] // 2 if centre is None else centre)
    acceleration = xsd.accelerationFactorType(kspace_encoding_step_1=2, kspace_encoding_step_2=1)
    encoding = xsd.encodingType(
        encodedSpace=create_space(*shape[:2], oversampling * shape[2]),
        reconSpace=create_space(*shape),
        encodingLimits=xsd.encodingLimitsType(kspace_encoding_step_1=lines),
        trajectory=xsd.trajectoryType(kind),
        parallelImaging=mode
        and xsd.parallelImagingType(
            accelerationFactor=acceleration, calibrationMode=xsd.calibrationModeType(mode)
        ),
    )
    conditions = xsd.experimentalConditionsType(H1resonanceFrequency_Hz=128_000_000)
    header = xsd.ismrmrdHeader(experimentalConditions=conditions, encoding=[encoding])
    with ismrmrd.Dataset(str(path)) as dataset:
        dataset.write_xml_header(xsd.ToXML(header))
        for readout in readouts:
            dataset.append_acquisition(readout)
