"""CSV files of classes, numbers and label sets."""

import os

import pytest
import torch
from PIL import Image

from toolkit.config import get_cfg
from toolkit.data import ResidentImages, build_dataset, index_of
from toolkit.tasks.label_checks import check_class_names
from toolkit.utils import UserError


@pytest.fixture
def read(tmp_path):
    def read(text, kind="class", folder=".", names=(), **args):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in "1.png", "2.JPG", "3.png":
            Image.new("L", (4, 4)).save(tmp_path / folder / name)
        (tmp_path / "train.csv").write_text(text)
        spec = {"NAME": str(tmp_path / "train.csv"), "ARGS": args}
        return build_dataset(get_cfg(), spec, "DATASETS.TRAIN", targets=kind, names=names)

    return read


@pytest.mark.parametrize("folder", [".", "train", "train_images", "images"])
@pytest.mark.parametrize(
    "text",
    [
        "id,label\n1,cat\n2,dog\n",
        "Id;Breed\n1;cat\n2;dog\n",
        ",image_id,species\n0,1,cat\n1,2,dog\n",
        "id,filename,species,group\n8,1.png,cat,a\n9,2.JPG,dog,b\n",
        "image_id,cat,dog\n1,1,0\n2,0,1\n",
        "1.png cat\n2.JPG  dog \n",
        "id label\n1 cat\n2 dog\n",
    ],
)
def test_competition_files_load_as_they_are(read, text, folder):
    dataset = read(text, folder=folder)
    assert [os.path.basename(path) for path in dataset.paths] == ["1.png", "2.JPG"]
    assert [dataset.classes[label] for label in dataset.labels] == ["cat", "dog"]


def test_a_list_may_have_spaces_in_its_paths_and_numbers_for_names(read):
    dataset = read("my photos/1.png 1\nmy photos/3.png 0\n", folder="my photos", classes=["b", "a"])
    assert dataset.classes == ["b", "a"] and dataset.labels.tolist() == [1, 0]


def test_a_test_file_is_read_with_the_training_files_arguments(read, tmp_path):
    read("id,label\n1,a\n")
    (tmp_path / "test.jsonl").write_text('{"scan": "1.png", "a": -1, "b": 0, "who": "ann"}\n')
    args = {"path": "scan", "label": ["a", "b"], "uncertain": 1, "group": "who"}
    cfg = get_cfg()
    cfg.DATASETS.TRAIN = [{"NAME": "train.csv", "ARGS": args}]
    dataset = build_dataset(cfg, tmp_path / "test.jsonl", "DATASETS.TEST", targets="sets")
    assert dataset[0][1].tolist() == [1, 0] and dataset.groups is not None


def test_arguments_name_the_columns_and_the_folder(read, tmp_path):
    text = "who,scan,site,grade\nann,1,x,low\nAnn,2,y,high\nbob,3,y,low\n"
    args = {"path": "scan", "label": "Grade", "group": "who", "images": str(tmp_path / "far")}
    dataset = read(text, folder="far", **args)
    assert dataset.classes == ["high", "low"] and dataset.labels.tolist() == [1, 0, 1]
    assert dataset.groups[0] == dataset.groups[1] != dataset.groups[2]


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("id,price\n1,200000\n2,1.5e5\n", ["price"], [[200000], [150000]]),
        ("id;price\n1;1,500\n2;-2,25\n", ["price"], [[1.5], [-2.25]]),
        ("1.png,0.5\n2.JPG,7\n", ["target"], [[0.5], [7]]),
        ("id,weight\n1,70\n2,80\n", ["weight"], [[70], [80]]),
        ("id,x,city,y,group\n1,1,Ulm,2,7\n2,3,Rom,4,8\n", ["x", "y"], [[1, 2], [3, 4]]),
    ],
)
def test_numbers_are_read(read, text, names, values):
    dataset = read(text, "numbers")
    assert dataset.target_names == names and [dataset[i][1].tolist() for i in (0, 1)] == values


@pytest.mark.parametrize(
    "text",
    [
        "image,labels\n1,rust scab\n2,scab\n3,\n",
        "id,tags\n1,scab|rust\n2,scab\n3,\n",
        "id,label\n1,rust; scab\n2,scab;\n3,\n",
        'id,findings\n1,"rust, scab"\n2,scab\n3,\n',
        "id,labels\n1,\"['rust', 'scab']\"\n2,['scab']\n3,[]\n",
        'id,labels\n1,"[""rust"",""scab""]"\n2,[scab]\n3,[]\n',
        "id,rust,scab\n1,1,1\n2,0,1\n3,0,0\n",
        "id,rust,scab,age\n1,TRUE,1.0,31\n2,False,yes,50\n3,,0,7\n",
        "id,label_1,label_2\n1,scab,rust\n2,scab,\n3,,\n",
        "id,label\n1,rust\n2,scab\n1,scab\n3,\n",
        "id,label,label_2\n1,scab,rust\n2,scab,NA\n3,NA,NA\n",
        "id,labels,group\n1,rust scab,0\n2,scab,1\n3,#N/A,1\n",
        "image_id,rust,scab\n1.png,1,1\n2.JPG,-1,1\n3.png,-1,-1\n",
        "3\nrust scab \n1.png  1  1\n2.JPG -1  1\n3.png -1 -1\n",
    ],
)
def test_label_sets_are_read_however_they_are_written(read, text):
    dataset = read(text, "sets")
    assert dataset.target_names == ["rust", "scab"]
    assert [dataset[i][1].tolist() for i in range(len(dataset))] == [[1, 1], [0, 1], [0, 0]]


def test_a_point_is_decimal_if_another_cell_shows_it(read):
    assert read("id;price\n1;215.000\n2;9.5\n", "numbers")[0][1].tolist() == [215]


def test_a_label_with_a_space_stays_whole(read):
    trained = read("id,labels\n1,No Finding\n2,Mass|Pleural Thickening\n", "sets").target_names
    assert trained == ["Mass", "No Finding", "Pleural Thickening"]
    test = read("id,labels\n1,No Finding\n", "sets", names=trained)
    assert test[0][1].tolist() == [0, 1, 0]
    with pytest.raises(UserError, match=r"line 2: .*no label 'Mas'.*Did you mean Mass"):
        read("id,labels\n1,Mas\n", "sets", names=trained)


@pytest.mark.parametrize(
    ("text", "kind", "args", "message"),
    [
        ("id,breed,site\n1,a,b\n", "class", {}, r"breed, site.*DATASETS.TRAIN.*ARGS.label"),
        ("id,breed,site\n1,a,b\n", "class", {"label": "bred"}, "no column 'bred'.*breed"),
        ("id,breed\n1,a\n", "class", {"lable": "breed"}, "Did you mean label"),
        ("id,a,b\n1,1,1\n", "class", {}, "line 2: .*TASK multilabel"),
        ("id,label\n9,a\n", "class", {}, "line 2: there is no file.*ARGS.images"),
        ("id,label,group\n1,a,\n", "class", {}, "line 2: the group is missing"),
        ("id,price\n1,5\n2,\n", "numbers", {}, "line 3: price is ''"),
        ("id;price\n1;215.000\n2;950\n", "numbers", {}, "line 2: .*may separate thousands"),
        ("id,price\n1,nan\n", "numbers", {}, "line 2: price is 'nan'"),
        ('id,price\n1,"200,000"\n', "numbers", {}, "line 2: price is '200,000'"),
        ("id;price\n1;2,5\n2;1.234\n", "numbers", {}, "line 3: price is '1.234'"),
        ("id,x,y\n1,1,2\n2,3,n/a\n", "numbers", {}, "line 3: y is 'n/a'"),
        ('id,labels\n1,a|b\n2,"c,d"\n', "sets", {}, "ARGS.separator"),
        ("id,a,b,c\n1,1,0,1\n2,0,1,-1\n", "sets", {"label": ["a", "c"]}, "line 3: c is '-1'"),
        ("id,labels\n1,rust scab\n2,Rust\n", "sets", {}, "nearly the same"),
    ],
)
def test_a_doubtful_file_is_refused(read, text, kind, args, message):
    with pytest.raises(UserError, match=message):
        read(text, kind, **args)


@pytest.mark.parametrize(
    ("classes", "advice"),
    [
        (["rust", "scab", "rust scab"], "multilabel"),
        (["red car", "blue bus", "red bus", "blue car"], None),
        ([str(year) for year in range(1990, 2024)], None),
        (["a|b", "a"], "multilabel"),
        (["0.5", "1.5", "2.5"], "regression"),
        ([str(200_000 + 13 * n) for n in range(600)], "regression"),
        (["golden retriever", "labrador retriever", "pug"], None),
        ([str(n) for n in range(10)], None),
        (["dog", "hot dog", "cat"], None),
    ],
)
def test_classes_that_look_like_something_else_are_warned_of(classes, advice, caplog):
    images = ResidentImages(torch.zeros(1000, 1, 1, 1), torch.arange(1000) % len(classes), classes)
    check_class_names(index_of(images))
    assert f"TASK {advice}" in caplog.text if advice else not caplog.text
