"""Facts about the benchmarks: their domains, sizes, addresses, checksums and terms."""

from typing import NamedTuple


class Remote(NamedTuple):
    name: str  # where it goes, under the data root
    checksum: str | None
    urls: tuple[str, ...]


class OnHub(NamedTuple):
    """A dataset on the Hugging Face hub, as parquet files."""

    name: str  # the folder that it goes to, under the data root
    repository: str
    revision: str


class Benchmark(NamedTuple):
    folders: tuple[str, ...]  # what its folder or archive is called, in lower case and without punctuation
    images: dict[str, int]  # in each domain
    classes: int
    notice: str
    copies: tuple[Remote | OnHub, ...]  # any one of them will do


_DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_VLCS_CHECKSUM = "md5:8870171eba660927d9668f4e515928e4"
_MNIST_HOSTS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://raw.githubusercontent.com/fgnt/mnist/master/",
)
MNIST_NOTICE = "12 MB; by LeCun, Bottou, Bengio and Haffner, usually quoted as CC BY-SA 3.0"
MNIST = [
    Remote(f"MNIST/raw/{name}.gz", f"md5:{md5}", tuple(f"{host}{name}.gz" for host in _MNIST_HOSTS))
    for name, md5 in [
        ("train-images-idx3-ubyte", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte", "ec29112dd5afa0611ce80d1b7f02629c"),
    ]
]

BENCHMARKS = {
    "pacs": Benchmark(
        ("pacs", "kfold", "pacsparquet"),
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        7,
        "190 MB; by Li, Yang, Song and Hospedales, with no stated licence: use it for research only",
        (OnHub("pacs-parquet", "flwrlabs/pacs", "394113073258ead631f617d2e13bb377c0715c4b"),),
    ),
    "vlcs": Benchmark(
        ("vlcs",),
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        "up to a few GB; by Fang, Xu and Rockmore, under the terms of its four source datasets. "
        "Its address is reported dead, in github.com/facebookresearch/DomainBed/issues/165",
        (
            Remote("VLCS.tar.gz", _VLCS_CHECKSUM, (_DRIVE + "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8",)),
            Remote("VLCS.zip", None, (_DRIVE + "1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd",)),
        ),
    ),
    "officehome": Benchmark(
        ("officehome", "officehomedg", "officehomedataset10072016", "officehomeparquet"),
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real_World": 4357},
        65,
        "about 1 GB; by Venkateswara et al., for non-commercial research and education only",
        (OnHub("officehome-parquet", "flwrlabs/office-home", "d430d44779e929b335be368ab3456484e5de36bb"),),
    ),
    "domainnet": Benchmark(
        ("domainnet", "domainnetparquet"),
        dict(clipart=48129, infograph=51605, painting=72266, quickdraw=172500, real=172947, sketch=69128),
        345,
        "18 GB; by Peng et al., for non-commercial research and education only",
        (OnHub("domainnet-parquet", "wltjr1007/DomainNet", "ee20570ae7a29c51571e55a9a17983f7625295d6"),),
    ),
}

# Dassl's VLCS has other names for the domains, and numbers for the classes.
DOMAIN_ALIASES = {"caltech": "caltech101", "sun": "sun09", "pascal": "voc2007"}
VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}

DOMAINNET_LISTS = "https://csr.bu.edu/ftp/visda/2019/multi-source/domainnet/txt/"  # for a copy that lacks them
DOMAINNET_LIST_CHECKSUMS = {
    "clipart_train.txt": "md5:b4349693a7f9c05c53955725c47ed6cb",
    "clipart_test.txt": "md5:f5ddbcfd657a3acf9d0f7da10db22565",
    "infograph_train.txt": "md5:379b50054f4ac2018dca4f89421b92d9",
    "infograph_test.txt": "md5:779626b50869edffe8ea6941c3755c71",
    "painting_train.txt": "md5:7db0e7ca73ad9982f6e1f7f3ef372c0a",
    "painting_test.txt": "md5:232b35dc53f26d414686ae579e38d9b5",
    "quickdraw_train.txt": "md5:b732ced3939ac8efdd8c0a889dca56cc",
    "quickdraw_test.txt": "md5:c1a828fdfe216fb109f1c0083a252c6f",
    "real_train.txt": "md5:8ebf02c2075fadd564705f0dc7cd6291",
    "real_test.txt": "md5:6098816791c3ebed543c71ffa11b9054",
    "sketch_train.txt": "md5:1233bd18aa9a8a200bf4cecf1c34ef3e",
    "sketch_test.txt": "md5:d8a222e4672cfd585298aa14d02ea441",
}
