"""Rough costs, in the time of one vector multiply-add. They rank recipes and size work items."""

STORE = 2  # of a vector
FAR_LOAD = 2  # of a vector that the hardware does not prefetch
FAR_LINE = 10  # of a cache line that is far from the one before
WIDEN = 0.5  # of a vector of 16-bit floats
DECODE = 1  # of a vector of quantised terms
DIGITISE = 3  # for each element
ORDERED_LINE = 20  # of a cache line from memory, with the best prefetching
UNORDERED_LINE = 26  # with that of register tiles
MATRIX_PRODUCT = 40  # one instruction of the matrix unit, with its share of the loads
SHUFFLE = 0.5
TRANSPOSE = 8  # for each vector: its load, its shuffles and its store
REDUCE = 16  # adding up the lanes of one row of dot products
TILE = 20  # starting and finishing one, besides its stores
ITEM = 200  # a trip of the loop over blocks
GRAIN = 30_000  # worth handing to another thread: about 10 microseconds
AWAKE_GRAIN = 5_000  # to one that need not be woken
