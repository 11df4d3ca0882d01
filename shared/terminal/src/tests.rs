use crate::screen::{MAX_COLUMNS, MAX_ROWS};
use crate::{Rendered, Screen, is_plain, printable};

fn screen(output: impl AsRef<[u8]>) -> Screen {
    let mut screen = Screen::new(1 << 20);
    screen.feed(output.as_ref());
    screen
}

fn text(output: impl AsRef<[u8]>) -> String {
    screen(output).finish().text
}

/// The text with `|` at each seam.
fn seamed(output: impl AsRef<[u8]>) -> String {
    let Rendered { mut text, seams } = screen(output).finish();
    seams.iter().rev().for_each(|seam| text.insert(*seam, '|'));
    text
}

#[test]
fn codes_are_removed() {
    for (output, shown) in [
        ("\x1b[1;31merror\x1b[0m: \x1b[38:2::1:2:3mx\x1b(B\x1b[m\x0f\n", "error: x\n"),
        ("a \x1b[01;31m\x1b[Kmatch\x1b[m\x1b[K b", "a match b"),
        ("\x1b]0;títle\x07a \x1b]8;;http://a.test\x1b\\link\x1b]8;;\x1b\\", "a link"),
        ("\x1b[?25la\x1b[?25h\x07\x1bPq#0\x1b\\", "a"),
        ("\x1b]0;never ended\nnext", "\nnext"),
        ("a \r\nb\r\r\n\r\n", "a \nb\n\n"),
        ("a\tb\0c\x1fd  \n\x1b[", "a\tb\0c\x1fd  \n"),
    ] {
        assert_eq!(seamed(output), shown, "{output:?}");
    }
    assert_eq!(text(b"\x1b[ma\xff\x80b\xe2\x82"), "a\u{fffd}\u{fffd}b\u{fffd}");
}

#[test]
fn a_redrawn_line_is_shown_once() {
    for (output, shown) in [
        ("\r 10%\r 50%\r100%\n", "100%\n"),
        ("100%\r", "100%"),
        ("[    ] build\r[ OK ]\n", "[ OK ] build\n"),
        ("working\r       \rok\n", "ok\n"),
        ("wait |\x08/\x08-\x08done", "wait done"),
        ("N\x08NA\x08A _\x08x", "NA x"),
        ("Building [==> ]\r\x1b[KCompiling a\nBuilding [===>]\r\x1b[K", "Compiling a\n"),
        ("long line\x1b[2K\x1b[1Gok", "ok"),
        ("abcdef\x1b[3D\x1b[1K", "    ef"),
        ("a: 1\nb: 1\n\x1b[2A\x1b[2Ka: 2\r\x1b[2B\x1b[1A\x1b[2Kb: 2\r\x1b[1B", "a: 2\nb: 2\n"),
        ("\router 0\n\rinner 0\x1b[A\router 1\n\rinner 1\x1b[A\n\n", "outer 1\ninner 1\n"),
        ("a\nb\nc\n\x1b[2F\x1b[Jd\n", "a\nd\n"),
        ("a\nb\nc\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[2K\x1b[Gd\n", "d\n"),
        ("n: \x1b71\x1b82\x1b[u3", "n: 3"),
        ("log\n\x1b[H\x1b[2Jone\nold\n\x1b[H\x1b[2Jtwo\n", "log\ntwo\n"),
        ("Loading.\r完成完成", "完成完成"),
        ("完成\rx", "x 成"),
        ("a\tb\rc", "c\tb"),
        ("\x1b[3A\ra: 2\x1b[3B\x1b[1A\rc: 2\r\x1b[1B", "a: 2\nc: 2\n"),
    ] {
        assert_eq!(text(output), shown, "{output:?}");
    }
}

#[test]
fn a_seam_is_where_text_was_cut() {
    for (output, shown) in [
        ("secret\rab", "ab|cret"),
        ("secret\x08\x08ab", "secr|ab"),
        ("secret\x08\x08  ", "secr|"),
        ("secret\x1b[2D\x1b[K\n", "secr|\n"),
        ("secret\x1b[2D\x1b[Kx", "secr|x"),
        ("secret\x1b[5D\x1b[1K", "  |cret"),
        ("\x1bsecret", "|ecret"),
        ("secret\rwhole line", "whole line"),
        ("secret\rok    ", "ok"),
    ] {
        assert_eq!(seamed(output), shown, "{output:?}");
        assert_eq!(seamed(screen(output).condense(0)).trim_end(), shown.trim_end(), "{output:?}");
    }
    let long = "x".repeat(MAX_COLUMNS);
    assert_eq!(seamed(format!("{long}yz\rabc")), format!("{long}|abc"));
}

#[test]
fn long_plain_text_is_unchanged_and_its_end_can_be_redrawn() {
    for plain in ["é€ \n".repeat(50_000), "€".repeat(100_000) + "\n"] {
        assert!(text(format!("\x1b[m{plain}old\n\x1b[Anew\n")) == plain + "new\n");
    }
}

#[test]
fn only_the_ends_of_long_text_are_kept() {
    let mut screen = Screen::new(1_000);
    (0..10_000).for_each(|line| screen.feed(format!("\x1b[1m{line}\n").as_bytes()));
    let text = screen.finish().text;
    assert!(text.starts_with("0\n1\n") && text.ends_with("9998\n9999\n"), "{text}");
    assert!(text.contains(" bytes left out]\n") && text.len() < 1_000, "{text}");
}

#[test]
fn condensing_leaves_out_what_was_read_before() {
    let lines = |word: &str| format!("\x1b[1m{word}\n").repeat(MAX_ROWS * 3 / 4);
    let output = lines("old") + &lines("new");
    let condensed = screen(output).condense(lines("old").len() as u64);
    assert_eq!(text(condensed), text(lines("new")));

    let condensed = screen("a".repeat(10_000) + &"b".repeat(200_000)).condense(10_000);
    assert!(condensed == [b'b'; 200_000]);
}

#[test]
fn memory_is_bounded_on_hostile_codes() {
    let long = "9".repeat(1_000);
    for code in ["\x1b]x", "\x1b[99999Cx", "\x1b[999;999Hx\n", "\x1b[999Ax\x1b[J", "\t", &long] {
        let mut screen = Screen::new(1_000);
        screen.feed(b"\x1b[");
        screen.feed(code.repeat(500_000 / code.len()).as_bytes());
        assert!(screen.size() < 400_000, "{code:?}: {}", screen.size());
    }
}

#[test]
fn the_text_does_not_depend_on_where_the_output_is_split_or_condensed() {
    let parts: Vec<_> =
        "ab| |é|完|\t|\n|\r|\x08|\x1b[1m|\x1b]0;t\x07|\x1b[K|\x1b[1K|\x1b[2K|\x1b[A\
        |\x1b[B|\x1b[3C|\x1b[2D|\x1b[J|\x1b[?z"
            .split('|')
            .collect();
    let words = |text: String| Vec::from_iter(text.split_whitespace().map(String::from));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2_000 {
        let mut output = "top\n".repeat(30);
        output.extend((0..30).map(|_| parts[random.usize(..parts.len())]));
        let (first, rest) = output.as_bytes().split_at(random.usize(..output.len()));
        let mut split = screen(first);
        rest.chunks(random.usize(1..5)).for_each(|piece| split.feed(piece));
        assert_eq!(split.finish(), screen(&output).finish(), "{output:?}");

        let condensed = [&screen(first).condense(0), rest].concat();
        assert_eq!(words(text(condensed)), words(text(&output)), "{output:?} {}", first.len());
    }
}

#[test]
fn printable_text_knows_its_place_in_the_output() {
    let found = printable(b"a\x1b[1mb\n\x1b]0;tit");
    assert_eq!((&*found.text, &*found.offsets), ("ab\n", &[0, 5, 6, 7][..]));
    assert_eq!(printable(b"a\xe2\x82").offsets, [0, 1]);
}

#[test]
fn any_bytes_give_text_with_no_codes() {
    let bytes = b"\x1b\x1b\x1b[[[]\\\x07\r\n\x08\t0129;78ABCDEFGHJKMcsu x\xe5\xae\x8c\xff";
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2_000 {
        let output = Vec::from_iter((0..300).map(|_| bytes[random.usize(..bytes.len())]));
        let (first, rest) = output.split_at(random.usize(..output.len()));
        let mut split = screen(first);
        let condensed = [&split.clone().condense(random.u64(..300)), rest].concat();
        split.feed(rest);
        assert_eq!(split.finish(), screen(&output).finish(), "{output:?}");
        assert!(is_plain(text(&output).as_bytes()) && is_plain(text(condensed).as_bytes()));
    }
}
