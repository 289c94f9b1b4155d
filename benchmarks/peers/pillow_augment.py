"""The published recipe's training transform in Pillow: UniformAugment, resized crop, flips."""

import math
import random

from PIL import Image, ImageEnhance, ImageOps

GREY = (128, 128, 128)


def affine(image, matrix, resample):
    return image.transform(image.size, Image.AFFINE, matrix, resample, fillcolor=GREY)


def cutout(image, share):
    side = share * image.width
    x, y = (int(max(0, random.uniform(0, n) - side / 2)) for n in image.size)
    image = image.copy()
    image.paste(GREY, (x, y, int(x + side), int(y + side)))
    return image


OPS = [  # (operation, lowest magnitude, highest magnitude)
    (lambda i, m: affine(i, (1, m, 0, 0, 1, 0), Image.BICUBIC), -0.3, 0.3),
    (lambda i, m: affine(i, (1, 0, 0, m, 1, 0), Image.BICUBIC), -0.3, 0.3),
    (lambda i, m: affine(i, (1, 0, m * i.width, 0, 1, 0), Image.NEAREST), -0.45, 0.45),
    (lambda i, m: affine(i, (1, 0, 0, 0, 1, m * i.height), Image.NEAREST), -0.45, 0.45),
    (lambda i, m: i.rotate(m, fillcolor=GREY), -30, 30),
    (lambda i, m: ImageOps.autocontrast(i), 0, 0),
    (lambda i, m: ImageOps.invert(i), 0, 0),
    (lambda i, m: ImageOps.equalize(i), 0, 0),
    (lambda i, m: ImageOps.solarize(i, int(m)), 0, 256),
    (lambda i, m: ImageOps.posterize(i, int(m)), 4, 8),
    (lambda i, m: ImageEnhance.Contrast(i).enhance(m), 0.1, 1.9),
    (lambda i, m: ImageEnhance.Color(i).enhance(m), 0.1, 1.9),
    (lambda i, m: ImageEnhance.Brightness(i).enhance(m), 0.1, 1.9),
    (lambda i, m: ImageEnhance.Sharpness(i).enhance(m), 0.1, 1.9),
    (cutout, 0, 0.2),
]


def uniform_augment(image):
    for op, low, high in random.sample(OPS, 2):
        if random.random() < 0.5:
            image = op(image, random.uniform(low, high))
    return image


def crop_and_flip(image, size):
    area = random.uniform(0.7, 1) * image.width * image.height
    aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    w, h = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
    x, y = random.uniform(0, image.width - w), random.uniform(0, image.height - h)
    image = image.resize((size, size), Image.BILINEAR, (x, y, min(image.width, x + w), min(image.height, y + h)))
    for flip in (Image.FLIP_LEFT_RIGHT, Image.FLIP_TOP_BOTTOM):
        if random.random() < 0.5:
            image = image.transpose(flip)
    return image


def train_transform(image, size):
    return crop_and_flip(uniform_augment(image), size)
