"""Shapes from CSV and from sweeps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GEMM

from warpsmith.lab.cases import read_cases
from warpsmith.lab.selection import sweep
from warpsmith.runtime import registry


def read(tmp_path, content):
    (path := tmp_path / "shapes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return [str(case) for case in read_cases(path, GEMM, ["bf16"])]


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k,dtype\n4096,128,64,fp16\n1,2,3,\n",
        "\ufeffShapes of m n k, 2026\r\n\r\nK;DType;M;N\r\n64;FP16;4.096;128\r\n;;;\r\n3;;1;2",
        'sep=,\n"M" , "N", K, dtype\n"4,096",128.0,64,torch.float16\n# a note\nM,N,K,dtype\n1,2,3\n',
        "m\tn\tk\tdtype\n4 096\t128\t6.4e1\thalf\n1\t2\t3\n".encode("utf-16"),
        "m    n   k  dtype\n4096 128 64 fp16\n1    2   3\n",
        "Größen\r|m|n|k|dtype|\r|4096|128|64|fp16|\r|1|2|3||".encode("cp1252"),
    ],
)
def test_the_ways_that_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == ["4096x128x64 fp16 A @ B", "1x2x3 bf16 A @ B"]


def test_options_and_columns_of_ones_own(tmp_path):
    with pytest.warns(UserWarning, match="ignoring layer"):
        cases = read(tmp_path, 'layer,m,n,k,layout,bias,activation\n"up, proj",8,16,32,NT,TRUE,gelu\nx,8,8,8,,no,None')
    assert cases == ["8x16x32 bf16 A @ B.T + bias, gelu", "8x8x8 bf16 A @ B"]


@pytest.mark.filterwarnings("ignore:.*the columns that count")
@pytest.mark.parametrize(
    "content",
    [
        "name,m,n,k\n#1 qkv,16,128,256\n# the second layer\n#2 up,1,2,3",
        'm,n,k,note\n16,128,256,"two\nlines"\n#4,5,6\n1,2,3,a 5" disk',
        "```csv\nname,m,n,k\nqkv,16,128,256\nsum,1,2,3\nTotal,17,130,259\n```",
        "m,n,k,count\n16,128,256,32\n1,2,3,4",
    ],
)
def test_names_notes_and_counts_lose_no_row(tmp_path, content):
    assert read(tmp_path, content) == ["16x128x256 bf16 A @ B", "1x2x3 bf16 A @ B"]


def test_an_option_that_is_a_number(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("batch,heads,length,d,kv_heads,window\n1,8,64,32,1,16\n")
    (case,) = read_cases(path, registry.find_spec("attention"), ["bf16"])
    assert str(case) == "1x8x64x32 bf16 on 1 heads window 16"


@pytest.mark.filterwarnings("ignore:.*the columns that count")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n1,2,3\n\n4,096,2,3", "csv:4: it has 4 cells for 3 columns"),
        ("m;n;k\n4.000;2;3", "csv:2: m is '4.000', which may be 4 or 4000"),
        ("title\nm,n,k\n1,2.5,3", "csv:3: n must be a positive whole number, got '2.5'"),
        ("m,n,k\n#REF!,2,3", "csv:2: m must be"),
        ("m,n,k\n1,2", "csv:2: k must be"),
        ("m,n,k,M\n1,2,3,4", "csv:1: two columns are named m"),
        ("m,n,k,dtype\n1,2,3,int4", "csv:2: .*not 'int4'"),
        ("m,n,k,layout\n1,2,3,x", "csv:2: layout must be one of nn"),
        ("m,n,k,note\n4,096,128,64", "csv:2: 4,096 may be one number or two"),
        ("m,n,k,note\n8,8,8,\n14,336,128,64", "csv:3: 14,336 may be one"),
        ("m n k layer\n8 8 8 qkv\n64 14 336 64", "csv:3: 14 336 may be one"),
        ('m,n,k,note\n1,2,3,"up\n4,5,6,down\n', "csv:2: a quote"),
        ('m,n,k,note\n1,2,3,\n4,5,6,"down', "csv:3: a quote"),
        ('m,n,k,note\n1,2,3,"\n4,5,6,"\n7,8,9,', "csv:2: a quote"),
        ("name,m,n,k\n#qkv,1,2,3\nup,4,5,6", "csv:2: '#qkv' may be a name or begin a comment"),
        ("1,2,3\nm,n,k\n4,5,6", "csv:1: this row of sizes is above the header"),
        ("1,2,3", "no line that names the columns m, n, k"),
        ("m,n,k\n", "no rows"),
        ("m,n,k\n" + "1,2,3\n" * 200_000, "the limit for such a file is 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_doubt_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@given(sizes=st.lists(st.integers(1, 10**9), min_size=3, max_size=3), mark=st.sampled_from(["", " ", "'", "_"]))
def test_any_size_comes_back(tmp_path, sizes, mark):
    row = ";".join(f"{size:,}".replace(",", mark) for size in sizes)
    assert read(tmp_path, f"m;n;k\n{row}") == ["{}x{}x{} bf16 A @ B".format(*sizes)]


def test_sweeps():
    assert sweep("3, 256:1500,10:30:10") == [3, 256, 512, 1024, 10, 20, 30]
    for text in ("", "0", "8:4", "1:2:0", "1:99999:1", "big"):
        with pytest.raises(ValueError, match="--sizes"):
            sweep(text)
