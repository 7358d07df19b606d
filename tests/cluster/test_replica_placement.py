from dataclasses import replace

import pytest

from warmstate.api.options import EngineOptions
from warmstate.cluster.local_ray import is_loopback
from warmstate.cluster.placement import place_locally, place_on_cluster
from warmstate.errors import ModelError
from warmstate.system.sizes import available_memory


@pytest.fixture(params=["torch", "triton"])
def options(request):
    return EngineOptions(backend=request.param)


@pytest.mark.parametrize("device", [None, "cuda", "cuda:0"])
def test_a_replica_takes_a_gpu_and_sizes_its_own_budget(options, device):
    options = replace(options, device=device)
    for placement in (place_locally(options, 2, gpus=2), place_on_cluster(options, gpus=1)):
        assert (placement.gpus, placement.options.device, placement.options.cache_memory) == (1, device, None)


def test_without_gpus_replicas_stay_on_the_cpu_and_divide_the_memory(options):
    local, remote = place_locally(options, 4, gpus=0), place_on_cluster(options, gpus=0)
    assert [(each.gpus, each.options.device) for each in (local, remote)] == [(0, "cpu")] * 2
    assert 0 < 4 * local.options.cache_memory < available_memory() / 2
    assert remote.options.cache_memory is None


def test_other_devices_take_no_gpu(options):
    for other in (EngineOptions(), replace(options, device="cpu"), replace(options, device="mps")):
        for placement in (place_locally(other, 2, gpus=2), place_on_cluster(other, gpus=2)):
            assert (placement.gpus, placement.options.device) == (0, other.device)


def test_a_missing_gpu_is_refused_here_and_awaited_on_a_cluster(options):
    options = replace(options, device="cuda")
    with pytest.raises(ModelError, match="no GPU"):
        place_locally(options, 2, gpus=0)
    assert place_on_cluster(options, gpus=0).gpus == 1


def test_replicas_share_a_gpu_only_with_a_stated_budget(options):
    with pytest.raises(ModelError, match="--cache-memory"):
        place_locally(options, 3, gpus=2)
    assert place_locally(replace(options, cache_memory="1GiB"), 3, gpus=2).gpus == 0.5


def test_an_ordinal_that_ray_hides_is_refused(options):
    options = replace(options, device="cuda:1")
    with pytest.raises(ModelError, match="CUDA_VISIBLE_DEVICES"):
        place_locally(options, 2, gpus=2)
    with pytest.raises(ModelError, match="CUDA_VISIBLE_DEVICES"):
        place_on_cluster(options, gpus=2)


def test_only_loopback_hosts_count_as_such():
    assert all(map(is_loopback, ["127.0.0.1", "[::1]", "localhost"]))
    assert not any(map(is_loopback, ["192.0.2.1", "head.example", ""]))
