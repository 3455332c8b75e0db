"""The classes that pickles of 0.2.0 name here. Their state is that of the library's layers."""

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

GrowingLayer, GrowingSlidingLayer = DynamicLayer, DynamicSlidingWindowLayer
