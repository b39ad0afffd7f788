"""dma-bufs on a driver that takes none. The emulated cards' tests have the drivers that do."""

from harness.dma_bufs import lend_descriptors


def test_rxe_answers_for_a_dma_buf_as_it_does_bare():
    assert lend_descriptors()["dma-buf"] != "ok"
