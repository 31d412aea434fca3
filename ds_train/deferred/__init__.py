"""Builds a network without its values, so that a rank never has to hold all of it.

While `recording` is on, a constructor runs unchanged, but its tensors are `Deferred`: each has a recipe for
its values instead of memory. A recipe lists the operations that made the tensor, down to a file or to the
state of the random generator. Following it later gives the same bits as the constructor would have. So the
engine can make one parameter at a time, keep its own shard, and read no more of a file than that.

    recipes.py         recipes, and how they are followed
    tensor.py          the `Deferred` tensor, and what each operation does to it
    randomness.py      keeps track of the random generator without drawing from it
    mapped_files.py    recognises a tensor that a library has mapped from a file
    recording.py       turns recording on, and makes tensors real again
"""
