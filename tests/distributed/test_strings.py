import pickle

import pytest
import torch.distributed as dist

from recpatch import broadcast_string, gather_strings
from tests.support.ranks import on_ranks

TEXTS = ["", "plain", "ends in NULs\0\0", "\0", "हिन्दी 中文 🎬", "lone \udc80 surrogate", " \r\n"]


@pytest.mark.new_ranks
def test_any_string_arrives_exactly_without_pickle():
    def exchange():
        pickler, rank = (pickle.Pickler, dist.distributed_c10d._pickler), dist.get_rank()
        pickle.Pickler = dist.distributed_c10d._pickler = None
        for index, text in enumerate(TEXTS):
            assert broadcast_string(text if rank == 1 else None, src=1) == text
            expected = [TEXTS[(index + source) % len(TEXTS)] for source in range(3)]
            assert gather_strings(expected[rank], dst=2) == (expected if rank == 2 else [])
        assert gather_strings("") == ([""] * 3 if rank == 0 else [])
        pickle.Pickler = pickler[0]

    on_ranks(3, exchange)


def test_fifty_megabytes():
    def exchange():
        text, rank = "añb€" * 7_200_000, dist.get_rank()
        assert broadcast_string(text if rank == 0 else "") == text
        assert gather_strings(text if rank else "x") == ([] if rank else ["x", text])

    on_ranks(2, exchange)


def test_a_subgroup_takes_global_ranks():
    def exchange():
        group, rank = dist.new_group([1, 2]), dist.get_rank()
        if rank == 0:
            with pytest.raises(ValueError, match="rank 0 is not a member"):
                broadcast_string("x", src=1, group=group)
            return
        assert broadcast_string(f"from {rank}", src=2, group=group) == "from 2"
        assert gather_strings(str(rank), dst=1, group=group) == (["1", "2"] if rank == 1 else [])
        with pytest.raises(
            ValueError, match=r"dst=0 is not among the group's global ranks \[1, 2\]"
        ):
            gather_strings("x", group=group)

    on_ranks(3, exchange)


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_without_a_process_group(text):
    assert broadcast_string(text) == text
    assert gather_strings(text) == [text]


def test_one_ranks_bad_argument_raises_on_all():
    def exchange():
        value = b"bytes" if dist.get_rank() == 1 else "text"
        with pytest.raises(TypeError, match="str on rank 1"):
            broadcast_string(value, src=1)
        with pytest.raises(TypeError, match="str on rank 1"):
            gather_strings(value)

    on_ranks(2, exchange)
