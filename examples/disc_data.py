"""Small images of discs, and a network to segment them, for the examples with Lightning and Accelerate."""

import numpy as np
from monai import transforms as T
from monai.data import DataLoader, Dataset, create_test_image_2d
from monai.networks.nets import UNet

KEYS = ("image", "label")


def draw(number):
    image, label = create_test_image_2d(48, 48, 3, 10, 4, 0.5, 1, 0, random_state=np.random.RandomState(number))
    return {"image": image, "label": label}


def disc_loader(ranks):
    """21 records in global batches of 4. In the last step of an epoch, only one rank has a record."""
    steps = [
        T.Lambda(draw),
        T.EnsureTyped(KEYS, dtype=np.float32),
        T.RandSpatialCropd(KEYS, 32),
        T.RandFlipd(KEYS, 0.5),
    ]
    return DataLoader(Dataset(range(21), steps), batch_size=max(4 // ranks, 1), shuffle=True)


def disc_network():
    return UNet(2, 1, 1, channels=(8, 16), strides=(2,))
