"""Several drivers for one job. test_faults.py kills one."""

from collections import Counter
from dataclasses import replace

import pytest

from pipeline.execute.resources import Node, ResourceOptions, plan_resources
from stages.core.record import Reply
from tests.support.jobs.echo import EchoWorker, manifest, run_echo, stored, write_jsonl


class Signed(EchoWorker):
    def engine(self, plan, meter):
        async def generate(record):
            record.reply = Reply(str(plan.part), "stop", [], [])

        generate.name = "generate"
        return generate


@pytest.mark.ray
def test_parts_share_out_the_files_and_fill_one_output_which_any_number_of_parts_resumes(tmp_path):
    def add_files(numbers):
        for file in numbers:
            write_jsonl(tmp_path / f"in/{file}.jsonl", [{"id": f"{file}-{n}", "question": "q"} for n in range(40)])

    (tmp_path / "in").mkdir()
    add_files(range(4))
    result = run_echo(tmp_path, tmp_path / "in", worker_type=Signed, executor="ray", resources={"parts": 2})
    assert (result.ok, result.done, manifest(tmp_path / "out")["counts"]["done"]) == (True, 160, 160)
    files = Counter((key.partition("-")[0], row["response"]) for key, row in stored(tmp_path / "out").items())
    assert (set(files.values()), {part for _, part in files}) == ({40}, {"0", "1"})
    add_files([4])
    result = run_echo(tmp_path, tmp_path / "in", worker_type=Signed)
    assert (result.done, result.skipped) == (200, 160)


def test_the_parts_divide_the_engines_and_are_no_more_than_those():
    plan = plan_resources(ResourceOptions(parts=3), [Node(64, 8)], 10**6)
    assert [replace(plan, part=part).own_engines.most for part in range(plan.parts)] == [3, 3, 2]
    assert plan_resources(ResourceOptions(parts=3), [Node(64, 2)], 10**6).parts == 2
