"""What a script that runs once gets back from a sharded graph."""

import numpy as np


def test_the_first_rank_gets_the_results_of_its_own_rows_in_order(ms):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    x = np.arange(6, dtype=np.float32).reshape(3, 2)

    class Negated(ms.nn.Cell):
        def construct(self, x):
            return -x

    ms.set_context(mode=ms.GRAPH_MODE)
    np.testing.assert_array_equal(Negated()(ms.Tensor(x)).asnumpy(), -x)
