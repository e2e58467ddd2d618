import hashlib
import json
import shutil
import struct

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from toolkit.data import read_image
from toolkit.utils import UserError
from toolkit_video.cache import EncodedClips
from toolkit_video.clips import find_clips, fit
from toolkit_video.moving import MovingImages


def levels(clip, fps=0):
    """Each frame's grey level, in tens."""
    return [round(float(frame.float().mean()) / 10) for frame in clip.frames((8, 8), 3, fps)]


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "A b é.MOV", "a.avi", "http:a.mkv"])
def test_video_files_decode_in_order(tmp_path, write_video, name):
    write_video(tmp_path / name)
    (clip,) = find_clips(tmp_path)
    assert levels(clip) == [0, 1, 2, 3, 4, 5]


def test_a_faster_video_is_thinned(tmp_path, write_video):
    write_video(tmp_path / "a.mkv", frames=9, fps=30)
    (clip,) = find_clips(tmp_path)
    assert levels(clip, fps=10) == [0, 3, 6]
    assert levels(clip, fps=60) == list(range(9))


def test_a_phones_rotated_video_is_upright(tmp_path):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, 16:] = 250
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("mpeg4", 10)
        stream.height, stream.width = 16, 32
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    # The track header's matrix turns it anticlockwise, so the bright right half goes on top.
    data = bytearray((tmp_path / "a.mov").read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, -(2**16), 0, 2**16, 0)
    (tmp_path / "a.mov").write_bytes(data)
    (frame,) = find_clips(tmp_path)[0].frames((32, 16), 1)
    assert frame[:, :14].min() > 240 and frame[:, 18:].max() < 10


def test_frame_folders_sort_by_number_and_ignore_clutter(tmp_path):
    (tmp_path / "walk").mkdir()
    for number in (1, 2, 10):
        Image.new("L", (8, 8), 10 * number).save(tmp_path / f"walk/frame{number}.PNG")
    (tmp_path / "walk/._frame1.PNG").write_bytes(b"macOS")
    (tmp_path / "walk/Thumbs.db").write_bytes(b"Windows")
    (tmp_path / "walk/loop").symlink_to(tmp_path)
    (tmp_path / "walk.txt").write_text("a walk")
    (clip,) = find_clips(tmp_path)
    assert (clip.name, clip.caption(), levels(clip)) == ("walk/", "a walk", [1, 2, 10])


def test_pictures_are_upright_cropped_and_8_bit(tmp_path):
    stripes = np.repeat(np.array([[0, 100, 200]], np.uint16) * 256, 4, axis=1).repeat(4, axis=0)
    Image.fromarray(stripes).save(tmp_path / "deep.png")
    assert fit(read_image(tmp_path / "deep.png"), (4, 4), 1).unique().tolist() == [100]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.array([[0, 255], [0, 255]], np.uint8)).save(tmp_path / "t.png", exif=exif)
    assert fit(read_image(tmp_path / "t.png"), (2, 2), 1).tolist() == [[[0, 0], [255, 255]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_as_editors_save_them(tmp_path, write_video, encoding):
    write_video(tmp_path / "a.mp4")
    Image.new("L", (8, 8)).save(tmp_path / "a.jpg")  # its thumbnail
    (tmp_path / "A.TXT").write_bytes("un café\r\nnoir\r\n\r\n".encode(encoding))
    assert [clip.caption() for clip in find_clips(tmp_path)] == ["un café noir"]
    (tmp_path / "a.mp4.txt").write_text("tea")
    with pytest.raises(UserError, match="differ"):
        find_clips(tmp_path)[0].caption()


def test_a_playlist_named_like_a_video_is_not_followed(tmp_path, write_video):
    write_video(tmp_path / "b.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile b.mp4\n")
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.format.name == "concat"
    with pytest.raises(UserError):
        levels(find_clips(tmp_path)[0])


@torch.no_grad()
def test_the_cache_holds_the_scaled_vae_mean_and_the_text_states(cache, base_folder):
    from diffusers import AutoencoderKL
    from transformers import CLIPTextModel

    vae = AutoencoderKL.from_pretrained(base_folder / "vae")
    encoder = CLIPTextModel.from_pretrained(base_folder / "text_encoder")
    dataset = EncodedClips(cache, frames=6)
    pixels = torch.stack(list(find_clips(cache.parent / "videos")[2].frames((16, 16), 3)))
    expected = vae.encode(pixels / 127.5 - 1).latent_dist.mean * 0.18215
    torch.testing.assert_close(dataset[2]["latents"], expected)
    cat, nothing = [0, 4, 2, 47] + [1] * 8, [0] + [1] * 11
    states = encoder(torch.tensor([cat, nothing])).last_hidden_state
    empty_text = load_file(cache / "blank.safetensors")["text"]
    torch.testing.assert_close(torch.stack([dataset[2]["text"], empty_text]), states)


def test_each_visit_takes_a_random_run_of_consecutive_frames(cache):
    whole, dataset = EncodedClips(cache, 6)[0]["latents"], EncodedClips(cache, 4)
    starts = set()
    for _ in range(30):
        run = dataset[0]["latents"]
        (start,) = [start for start in range(3) if torch.equal(run, whole[start : start + 4])]
        starts.add(start)
    assert starts == {0, 1, 2}


def test_short_and_broken_clips_are_named_and_left_out(tmp_path, write_video, encode, caplog):
    videos, cache = tmp_path / "videos", tmp_path / "cache"
    for name, frames in {"good": 6, "brief": 3, "still": 1}.items():
        write_video(videos / f"{name}.mp4", frames)
    (videos / "cut.mp4").write_bytes((videos / "good.mp4").read_bytes()[:200])
    (videos / "empty.webm").touch()
    (videos / "frames").mkdir()
    (videos / "frames/0.png").write_text("not a picture")
    encode(videos, cache, "--pixels", "rgb")
    index = json.loads((cache / "index.json").read_text())
    assert index["short"] == {"still.mp4": 1}
    assert list(index["broken"]) == ["cut.mp4", "empty.webm", "frames/"]

    assert len(EncodedClips(cache, frames=4)) == 1
    assert "2 left out as too short: brief.mp4, still.mp4" in caplog.text
    assert "3 left out as broken: cut.mp4, empty.webm, frames/" in caplog.text
    with pytest.raises(UserError, match=r"VIDEO\.FRAMES is 7.*has 6"):
        EncodedClips(cache, frames=7)


def test_encoding_resumes_and_follows_edits(tmp_path, cache, encode, monkeypatch, capsys):
    videos, new = shutil.copytree(cache.parent / "videos", tmp_path / "videos"), tmp_path / "new"

    def stop_after_four(clips, *args, **options):
        yield from clips[:4]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sys.stdout.isatty", lambda: True)  # Only a terminal gets the progress bar.
        patch.setattr("toolkit_video.encode.track", stop_after_four)
        encode(videos, new)
    with pytest.raises(UserError, match="unfinished"):
        EncodedClips(new, 6)
    encode(videos, new)
    assert "6 clips ready (4 from before" in capsys.readouterr().out
    resumed, unbroken = (list(EncodedClips(root, 6)) for root in (new, cache))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)

    (videos / "ant.txt").write_text("an ant")
    (videos / "bee.mp4").unlink()
    cut = new / "clips" / f"{json.loads((new / 'index.json').read_text())['clips'][2]['key']}"
    cut = cut.with_suffix(".safetensors")
    cut.write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(UserError, match="Repair the cache"):
        EncodedClips(new, 6)[2]
    encode(videos, new)
    assert "5 clips ready (3 from before" in capsys.readouterr().out
    assert json.loads((new / "index.json").read_text())["clips"][0]["caption"] == "an ant"


def test_a_cache_is_never_mixed(cache, encode, base_folder):
    videos = cache.parent / "videos"
    with pytest.raises(UserError, match="another fps"):
        encode(videos, cache, "--base", base_folder, "--fps", 5)
    with pytest.raises(UserError, match="another base"):
        encode(videos, cache, "--pixels", "rgb")
    with pytest.raises(UserError, match="is not a cache"):
        encode(videos, videos)


@pytest.mark.parametrize("frames", [4, 12])
def test_moving_images_move_one_pixel_a_frame_and_stay_whole(frames):
    class Squares(list):
        classes = ("square",)

    dataset = MovingImages(Squares([(Image.new("L", (5, 5), 255), 0)]), frames, canvas=7, size=3)
    first_moves = set()
    for _ in range(60):
        clip, caption = dataset[0]
        assert caption == "square"
        assert (clip == 255).sum((1, 2, 3)).tolist() == [9] * frames
        moves = torch.stack([frame[0].nonzero()[0] for frame in clip]).diff(dim=0)
        assert moves.abs().amax(1).tolist() == [1] * (frames - 1)
        assert frames > 5 or len(moves.unique(dim=0)) == 1
        first_moves.add(tuple(moves[0].tolist()))
    assert len(first_moves) == 8


def test_transparent_parts_are_white_as_in_the_core(tmp_path):
    (tmp_path / "frames").mkdir()
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "frames/0.png")
    with av.open(str(tmp_path / "video.mov"), "w") as container:
        stream = container.add_stream("png", 10)
        stream.height, stream.width, stream.pix_fmt = 8, 8, "rgba"
        blank = av.VideoFrame.from_ndarray(np.zeros((8, 8, 4), np.uint8), "rgba")
        container.mux([*stream.encode(blank), *stream.encode()])
    firsts = [next(clip.frames((8, 8), 3)) for clip in find_clips(tmp_path)]
    assert [frame.unique().tolist() for frame in firsts] == [[255], [255]]


def test_a_cache_follows_the_tokenizer_and_one_without_that_record_stays_valid(
    cache, base_folder, encode, tmp_path, capsys
):
    base, new = shutil.copytree(base_folder, tmp_path / "base"), tmp_path / "cache"
    settings = json.loads((shutil.copytree(cache, new) / "settings.json").read_text())
    weights = [next((base / part).glob("*.safetensors")) for part in ("vae", "text_encoder")]
    hashes = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in weights)
    assert settings["base"] == hashlib.sha256(b"0.18215" + hashes).hexdigest()[:32]
    (base / "tokenizer/added_tokens.json").write_text("{}")
    arguments = cache.parent / "videos", new, "--base", base
    with pytest.raises(UserError, match="another config or tokenizer"):
        encode(*arguments)
    del settings["config or tokenizer"]
    (new / "settings.json").write_text(json.dumps(settings))
    encode(*arguments)
    assert "(6 from before" in capsys.readouterr().out
