"""The kernels of a linear layer. A call is a chain of up to three:

quantize   rounds x to e4m3, unless x stays as it is or `gemm` rounds it itself
gemm       the products, a tile of the result at a time; `hopper/` has sm90's
combine    adds up the partial sums, if k was split
"""
