"""Facts about the benchmarks: their domains, sizes, addresses, checksums and terms."""

from typing import NamedTuple


class Remote(NamedTuple):
    name: str  # where it goes, under the data root
    checksum: str | None
    urls: tuple[str, ...]


class Benchmark(NamedTuple):
    folders: tuple[str, ...]  # what its folder or archive is called, in lower case and without punctuation
    images: dict[str, int]  # in each domain
    classes: int
    notice: str
    copies: tuple[Remote, ...]  # any one of them will do


def _drive(key: str) -> tuple[str, ...]:
    return (f"https://drive.usercontent.google.com/download?id={key}&export=download&confirm=t",)


_MNIST_HOSTS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://raw.githubusercontent.com/fgnt/mnist/master/",
    "http://yann.lecun.com/exdb/mnist/",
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

_PACS_PARQUET = (
    "https://huggingface.co/datasets/flwrlabs/pacs/resolve/"
    "394113073258ead631f617d2e13bb377c0715c4b/data/train-00000-of-00001.parquet"
)
_PACS_SHA256 = "sha256:4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5"
BENCHMARKS = {
    "pacs": Benchmark(
        ("pacs", "kfold"),
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        7,
        "190 MB; by Li, Yang, Song and Hospedales, with no stated licence: use it for research only",
        (
            Remote("pacs.parquet", _PACS_SHA256, (_PACS_PARQUET,)),
            Remote("PACS.zip", "md5:fd5db817f7cdafeef3bfd525aaf9b42e", _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd")),
            Remote("PACS.zip", None, _drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE")),
        ),
    ),
    "vlcs": Benchmark(
        ("vlcs",),
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        "up to a few GB; by Fang, Xu and Rockmore, under the terms of its four source datasets",
        (
            Remote("VLCS.tar.gz", "md5:8870171eba660927d9668f4e515928e4", _drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8")),
            Remote("VLCS.zip", None, _drive("1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd")),
        ),
    ),
    "officehome": Benchmark(
        ("officehome", "officehomedg", "officehomedataset10072016"),
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real_World": 4357},
        65,
        "about 1 GB; by Venkateswara et al., for non-commercial research and education only",
        (
            Remote(
                "OfficeHome.zip", "md5:b1c14819770c4448fd5b6d931031c91c", _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC")
            ),
            Remote("OfficeHome.zip", None, ("https://wjdcloud.blob.core.windows.net/dataset/OfficeHome.zip",)),
        ),
    ),
    "domainnet": Benchmark(
        ("domainnet",),
        dict(clipart=48129, infograph=51605, painting=72266, quickdraw=172500, real=172947, sketch=69128),
        345,
        "18 GB; by Peng et al., for non-commercial research and education only",
        (),
    ),
}

# Dassl's VLCS has other names for the domains, and numbers for the classes.
DOMAIN_ALIASES = {"caltech": "caltech101", "sun": "sun09", "pascal": "voc2007"}
VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}

# DomainNet comes as an archive and two lists for each domain. Outside groundtruth/, two archives have no labels.
DOMAINNET = [
    Remote(
        "domainnet/" + path.rpartition("/")[2],
        f"md5:{md5}",
        tuple(f"{scheme}://csr.bu.edu/ftp/visda/2019/multi-source/{path}" for scheme in ("https", "http")),
    )
    for path, md5 in [
        ("domainnet/txt/clipart_train.txt", "b4349693a7f9c05c53955725c47ed6cb"),
        ("domainnet/txt/clipart_test.txt", "f5ddbcfd657a3acf9d0f7da10db22565"),
        ("domainnet/txt/infograph_train.txt", "379b50054f4ac2018dca4f89421b92d9"),
        ("domainnet/txt/infograph_test.txt", "779626b50869edffe8ea6941c3755c71"),
        ("domainnet/txt/painting_train.txt", "7db0e7ca73ad9982f6e1f7f3ef372c0a"),
        ("domainnet/txt/painting_test.txt", "232b35dc53f26d414686ae579e38d9b5"),
        ("domainnet/txt/quickdraw_train.txt", "b732ced3939ac8efdd8c0a889dca56cc"),
        ("domainnet/txt/quickdraw_test.txt", "c1a828fdfe216fb109f1c0083a252c6f"),
        ("domainnet/txt/real_train.txt", "8ebf02c2075fadd564705f0dc7cd6291"),
        ("domainnet/txt/real_test.txt", "6098816791c3ebed543c71ffa11b9054"),
        ("domainnet/txt/sketch_train.txt", "1233bd18aa9a8a200bf4cecf1c34ef3e"),
        ("domainnet/txt/sketch_test.txt", "d8a222e4672cfd585298aa14d02ea441"),
        ("groundtruth/clipart.zip", "cd0d8f2d77a4e181449b78ed62bccf1e"),
        ("infograph.zip", "720380b86f9e6ab4805bb38b6bd135f8"),
        ("groundtruth/painting.zip", "1ae32cdb4f98fe7ab5eb0a351768abfd"),
        ("quickdraw.zip", "bdc1b6f09f277da1a263389efe0c7a66"),
        ("real.zip", "dcc47055e8935767784b7162e7c7cca6"),
        ("sketch.zip", "658d8009644040ff7ce30bb2e820850f"),
    ]
]
