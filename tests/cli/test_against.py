"""`tilewright profile --against`, on a made-up file in msprof's format."""

import csv
import io
import json
from pathlib import Path

import pytest

import tilewright as tw

HEADING = (
    "Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Input Shapes,Input Data Types,"
    "Input Formats,Output Shapes,Output Data Types,aic_mac_time(us),aiv_vec_time(us)"
)
SUMMARY = f'''{HEADING}
mm,MatMulV3,AI_CORE,17.5\t,12.500,"""256,512;128,512""",FLOAT16;FLOAT16,ND;ND,"""256,128""",FLOAT16,3.0,0.0
mm,MatMulV3,AI_CORE,18.5\t,10.500,"""256,512;128,512""",FLOAT16;FLOAT16,ND;ND,"""256,128""",FLOAT16,2.0,0.0
mm,MatMulV3,AI_CORE,19.5\t,90.000,"""256,512;128,512""",FLOAT16;FLOAT16,ND;ND,"""256,128""",FLOAT16,4.0,0.0
norm,RmsNorm,AI_VECTOR_CORE,20.5\t,7.250,"""64,768;768""",DT_BF16;DT_BF16,ND;ND,"""64,768;64,1""",DT_BF16;FLOAT,0,1.5
half,Mul,AI_VECTOR_CORE,21.5\t,3.000,"""1000;""",FLOAT;FLOAT,ND;ND,"""1000""",FLOAT,0,0.1
pad,PadV3,AI_VECTOR_CORE,22.5\t,2.000,"""8""",FLOAT,ND,"""9""",FLOAT,0,0.1
sum,hcom_allReduce_,HCCL,23.5\t,1.500,N/A,N/A,N/A,N/A,N/A,N/A,N/A
_Z30matmul_broadcast_batch_kernelPh,,AI_CORE,24.5\t,1.000,N/A,N/A,N/A,N/A,N/A,0.25,0
'''


def rows(cli, text=SUMMARY, call=""):
    Path("op_summary.csv").write_bytes(text.encode())
    return json.loads(cli(f"profile {call} --against op_summary.csv -t Ascend910B3 --json").stdout)["against"]


def test_every_operation_in_the_file_is_modelled_or_explained(cli):
    product, norm, scaling, pad, collective, _ = rows(cli)
    a, b = tw.spec((256, 512), "float16"), tw.spec((512, 128), "float16", (2, 1024))
    assert (product["calls"], product["measured_us"], product["measured_pipes"]) == (3, 12.5, {"M": 3})
    assert product["modelled_us"] == tw.plan(tw.matmul, a, b, target="Ascend910B3").profile().time_us
    assert norm["task"] == "RmsNorm(bfloat16[64, 768], bfloat16[768])"
    assert scaling["task"] == "Mul(float32[1000], float32[])"
    assert norm["modelled_us"] > scaling["modelled_us"] > 0
    assert (pad["modelled_us"], pad["reason"]) == (None, "no formula for this type")
    assert "AI cores" in collective["reason"]
    text = cli("profile --against op_summary.csv").stdout
    assert "12.5 µs" in text
    assert "Not modelled, 2% of the time: PadV3" in text


def test_a_call_is_set_beside_its_exported_kernel_or_else_an_operator_on_its_inputs(cli):
    (own,) = rows(cli, call="matmul 32x32 32x32 --template broadcast_batch")
    assert (own["task"], own["measured_us"]) == ("kernel 0: broadcast_batch_kernel", 1)
    (theirs,) = rows(cli, call="rms_norm 64x768 768 -d bf16")
    assert theirs["measured_us"] == 7.25


def respelt(delimiter, change=str):
    text = io.StringIO()
    cells = ([change(cell) for cell in row] for row in csv.reader(io.StringIO(SUMMARY)))
    csv.writer(text, delimiter=delimiter).writerows(cells)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffProfile of a model\n\n" + SUMMARY.replace("\n", "\r\n") + ",,,\nTotal,,,,127.75\n",
        respelt(";", lambda cell: cell.replace(".", ",")),
        respelt("\t"),
        SUMMARY.replace("Op Name,OP Type,Task Type", "Name,Type,Accelerator Core").replace("Task Dur", "Dur"),
        SUMMARY.replace("\nnorm,", f"\n{HEADING}\nnorm,"),
    ],
    ids=["title", "semicolons", "tabs", "kernel_details", "joined"],
)
def test_the_file_may_be_saved_another_way(cli, text):
    assert rows(cli, text) == rows(cli)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (SUMMARY[:-20].encode(), "line 9: it has 7 cells"),
        (SUMMARY.replace("12.500", '"1,250"').encode(), "line 2: '1,250' is not a number"),
        (SUMMARY.encode("utf-16"), "not UTF-8"),
        (HEADING.encode(), "no tasks"),
        (b"a,b\n1,2\n", "no column 'Task Duration(us)'"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(refusal, data, words):
    Path("op_summary.csv").write_bytes(data)
    assert words in refusal("profile --against op_summary.csv")


def test_a_call_that_the_file_lacks_is_refused(refusal):
    Path("op_summary.csv").write_text(SUMMARY)
    assert "no task named like" in refusal("profile softmax 3x5 --against op_summary.csv")
    assert "OPERATOR" in refusal("profile")
