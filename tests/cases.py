"""Data in the shapes of real files, from synthetic pixels. Each function fills a folder, and returns the --dataset."""

import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES, SITES = ("cat", "dog", "fox"), ("day", "dusk", "night")


def _rng(name):
    return np.random.default_rng(list(hashlib.sha256(str(name).encode()).digest()[:8]))


def _save(root, name, pixels, **options):
    path = Path(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def _picture(name, k=0, size=32):
    """Coarse blobs that differ for each name. The strongest colour gives the class k."""
    blobs = _rng(name).integers(0, 140, (5, 5, 3))
    blobs[..., k % 3] += 110
    return Image.fromarray(blobs.astype("uint8")).resize((size, size), Image.Resampling.BICUBIC)


def _photo(root, name, k):
    _save(root, name, _picture(name, k))


def _mask(root, name):
    x, y, width, height = _rng(name).integers(2, 15, 4)
    pixels = np.zeros((32, 32), "uint8")
    pixels[y : y + height, x : x + width] = 255
    _save(root, name, pixels)


def _text(root, lines, name="labels.csv", encoding="utf-8"):
    file = Path(root, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))
    return file


def _table(root, header, cells, n=48, encoding="utf-8"):
    """Images im/<i>.png of class i % 2, and a row `cells(i, path)` for each."""
    for i in range(n):
        _photo(root, f"im/{i}.png", i % 2)
    rows = (",".join(map(str, cells(i, f"im/{i}.png"))) for i in range(n))
    return _text(root, [header, *rows], encoding=encoding)


def _tree(root, sites=SITES, n=12):
    for site in sites:
        for k, label in enumerate(CLASSES):
            for i in range(n):
                _photo(root, f"{site}/{label}/{i}.png", k)
    return Path(root)


def validation_from_one_site(root):

    def rare(i):
        return i // 2 % 16 == 5

    return _table(root, "filename,label,site", lambda i, p: [p, CLASSES[i % 2], SITES[(i + rare(i)) % 2]], n=128)


def unlabelled_new_site(root):
    return _table(root, "filename,label,site", lambda i, p: [p, CLASSES[i % 2] * (i < 48), SITES[i // 24]], n=72)


def site_named_none(root):
    return _tree(root, ("none", "blur", "noise"))


def id_taken_for_path(root):
    _photo(root, "im/48.png", 0)
    return _table(root, "id,photo,label", lambda i, p: [i + 1, p, CLASSES[i % 2]])


def coordinate_taken_for_class(root):
    return _table(root, "filename,x,y,defect", lambda i, p: [p, i % 4, i // 16, ("ok", "crack")[i % 2]])


def two_label_columns(root):
    return _table(root, "filename,label,diagnosis", lambda i, p: [p, f"box {i // 16}", ("benign", "malignant")[i % 2]])


def visit_hides_patient(root):
    return _table(root, "filename,label,group,patient_id", lambda i, p: [p, i % 2, f"week {i // 8}", i % 8], n=80)


def labels_joined_by_spaces(root):
    cells = ["cat", "dog", "fox", "cat dog", "dog fox", "cat fox"]
    return _table(root, "image,labels", lambda i, p: [p, cells[i % 6]])


def central_european_text(root):
    return _table(root, "filename,label", lambda i, p: [p, ("kočka", "pes")[i % 2]], encoding="cp1250")


def masks_beside_images(root):
    for k, label in enumerate(CLASSES):
        for i in range(20):
            _photo(root, f"{label}/{label} ({i}).png", k)
            _mask(root, f"{label}/{label} ({i})_mask.png")
    return Path(root)


def images_and_masks_folders(root):
    for k, label in enumerate(CLASSES):
        for i in range(15):
            _photo(root, f"{label}/images/{label}-{i}.png", k)
            _mask(root, f"{label}/masks/{label}-{i}.png")
    return Path(root)


def labels_in_json(root):
    listing = {
        site: {label: [f"{10 * k + i}.png" for i in range(10)] for k, label in enumerate(CLASSES)} for site in SITES
    }
    for site in SITES:
        for n in range(30):
            _photo(root, f"{site}/{n}.png", n // 10)
    _text(root, [json.dumps(listing)], "data.json")
    return Path(root)


def paths_from_another_machine(root):
    return _table(root, "Path,label", lambda i, p: [f"/home/someone/data/{p}", CLASSES[i % 2]])


def no_header(root):
    file = _table(root, "", lambda i, p: [p, CLASSES[i % 2], SITES[i // 16]])
    file.write_text(file.read_text().lstrip())
    return file


def id_fits_image_and_mask(root):
    for i in range(100, 124):
        _photo(root, f"cells/{i}.bmp", i % 2)
        _mask(root, f"cells/{i}.png")
    return _text(root, ["image ID,class", *(f"{i},{CLASSES[i % 2]}" for i in range(100, 124))])


def dirty_rows(root):
    file = _table(root, "filename,label,site", lambda i, p: [p, CLASSES[i % 2], SITES[i // 24] * (i % 15 != 3)], n=72)
    more = [f"im/gone{i}.png,cat,day" for i in range(3)] + ["im/0.png,dog,day", "im/1.png,cat,day"]
    return _text(root, [*file.read_text().splitlines(), *more])


def folders_for_each_split(root):
    for side, photos, versions in ("train", 10, 3), ("valid", 5, 1), ("test", 5, 1):
        lines = ["filename, cat, dog, fox"]
        for k in range(3):
            for n in range(photos * versions):
                name = f"{side}{k}_{n // versions}_jpg.rf.{hashlib.md5(f'{k} {n}'.encode()).hexdigest()}.jpg"
                _photo(root, f"{side}/{name}", k)
                lines.append(", ".join([name, *(str(int(j == k)) for j in range(3))]))
        _text(root, lines, f"{side}/_classes.csv")
    return Path(root)


def patients_numbered_in_each_site(root):
    for site in SITES:
        for k, label in enumerate(CLASSES[:2]):
            for i in range(20):
                _photo(root, f"{site}/{label}/{i // 2 + 1}/{i}.png", k)
    return Path(root)


def near_copies(root):
    for i in range(40):
        for j in range(5):
            _save(root, f"{('ok', 'bad')[i % 2]}/{i}_{j}.jpg", _picture(i, size=64), quality=91 + j)
    return Path(root)


def fixed_camera(root):
    scene = np.asarray(_picture("scene", size=64)).astype(int)
    for i in range(200):
        pixels = scene + _rng(i).integers(-6, 7, scene.shape)
        x, y = _rng(i).integers(4, 56, 2)
        pixels[y : y + 3, x : x + 3] = 255 * (i % 2)
        _save(root, f"{('pit', 'burr')[i % 2]}/{i}.png", pixels.clip(0, 255).astype("uint8"))
    return Path(root)


def jpeg_and_lossless_copy(root):
    for k, label in enumerate(CLASSES[:2]):
        for i in range(6):
            for site in "day", "dusk":
                _save(root, f"{site}/{label}/{i}.jpg", _picture((site, k, i), k, 640))
            _save(root, f"night/{label}/{i}.png", Image.open(Path(root, f"day/{label}/{i}.jpg")), compress_level=1)
    return Path(root)


def one_saturated_image(root):
    for site in SITES[:2]:
        for label, level in ("cold", 7020), ("hot", 7100):
            for i in range(20):
                pixels = level + _rng((site, label, i)).integers(-20, 20, (32, 32))
                if (label, i) == ("hot", 0):
                    pixels[:3, :3] = 65535
                _save(root, f"{site}/{label}/{i}.png", pixels.astype("uint16"))
    return Path(root)


def thermal(root, dtype="uint16", scale=1.0):
    for site in SITES[:2]:
        for label, top in ("cold", 4000), ("hot", 16000):
            for i in range(20):
                pixels = _rng((site, label, i)).uniform(0.75, 0.97, (32, 32)) * top * scale
                _save(root, f"{site}/{label}/{i}.{'png' if dtype == 'uint16' else 'tif'}", pixels.astype(dtype))
    return Path(root)


def annotated_errors(root):
    return _text(root, ["path,domain,class,predicted,confidence,note", "a.png,day,cat,dog,0.9,relabel"], "errors.csv")


def patients_in_paths(root):
    names = {f"scans/patient{p:05}/study{study}/view1.png": p % 2 for p in range(40) for study in (1, 2, 3)}
    return _listed(root, names)


def patients_in_file_names(root, in_class_folders):
    names = {}
    for patient in range(90):
        for eye in "left", "right":
            k = (patient + (eye == "left" and patient % 5 == 0)) % 3
            names[f"{k if in_class_folders else 'eyes'}/{patient + 10}_{eye}.png"] = k
    return _listed(root, names)


def _listed(root, class_of):
    for name, k in class_of.items():
        _photo(root, name, k)
    return _text(root, ["path,label", *(f"{name},{k}" for name, k in class_of.items())])


def fixed_views(root, first=0):
    """Two plants with five cameras each. Every frame is a new one, and every other frame shows a defect."""
    for plant in range(2):
        for view in range(5):
            for i in range(first, first + 10):
                rng = _rng((plant, view, i))
                image = _picture((plant, view), view, 80)
                if i % 2:
                    x, y = rng.integers(5, 70, 2)
                    ImageDraw.Draw(image).ellipse((x, y, x + 6, y + 6), fill=(200, 20, 20))
                pixels = np.asarray(image) + rng.normal(0, 2, (80, 80, 3))
                _save(
                    root,
                    f"plant{plant}/{('ok', 'defect')[i % 2]}/view{view}-{i}.png",
                    pixels.clip(0, 255).astype("uint8"),
                )
    return Path(root)


def drawing(name):
    """Thin black strokes on white."""
    image = Image.new("RGB", (227, 227), "white")
    for stroke in _rng(name).integers(20, 207, (4, 6)).tolist():
        ImageDraw.Draw(image).line(stroke, "black", 2)
    return image


def repeated_target(root):
    for k, label in enumerate(CLASSES[:2]):
        for i in range(100):
            _save(root, f"new/{label}/{i}.png", _picture((k, i % 10), k))
            if i < 12:
                _photo(root, f"day/{label}/{i}.png", k)
    return Path(root)
