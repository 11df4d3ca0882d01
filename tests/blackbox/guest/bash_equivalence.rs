//! Tests that generated scripts give the same output and exit code in Berth's shell as in a plain
//! `bash -c`.
//!
//! The plain bash comes from the same image, and Docker runs it directly. `BERTH_TEST_SEED` and
//! `BERTH_TEST_SCRIPTS` choose other scripts, and more of them.

use std::process::Command;

use berth_tests::{isolated, run, unique_name};
use fastrand::Rng;

use super::*;

/// `W` stands for a word and `N` for a digit.
const SIMPLE: &[&str] = &[
    "echo W W",
    "echo -n W",
    "echo W >&2",
    "printf '%s|' W W",
    "printf 'a\\0b\\377\\n\\n'",
    "a=W",
    "export b=W",
    "unset a",
    "list+=(W W)",
    "declare -i n=N; n+=N; echo $n",
    "echo \"$? $# $0 ${#list[@]}\"",
    "true",
    "false",
    "(exit N)",
    "seq N",
    "cat",
    "read -r a",
    "cat <<< W",
    "echo W > file",
    "echo W >> file",
    "cat file",
    "mkdir -p sub && cd sub; echo \"${PWD##*/s}\" | grep -c ^ub",
    "no-such-command W",
    "sh -c 'echo \"$b\"'",
    "exec 3> three; echo W >&3; exec 3>&-; cat three",
    "set -- W W; shift; echo \"$@\"",
    "true | (exit N) | true; echo \"${PIPESTATUS[*]}\"",
    "cat <(echo W)",
    "yes | head -n N",
    "{ echo W > job; exit N; } & wait $!; echo $?; cat job",
    "eval 'echo W'",
    "f",
];
const RARE: &[&str] = &[
    "exit N",
    "set -e",
    "set -u",
    "set -o pipefail",
    "set -f",
    "set -C",
    "IFS=a",
    "exec 2>&1",
    "trap 'echo caught' USR1; kill -USR1 $$",
    "echo $((N / 0))",
    "echo ${missing?}; echo survived",
    "readonly r=1",
    "{ cat <<EOF\n$a `echo W` \\$b\nEOF\n}",
    "{ cat <<'EOF'\n$a ' \" \\\nEOF\n}",
    "echo one \\\n  two",
    "{ true # it's a comment\n}",
    "printf() { echo shadowed; }; read() { echo shadowed; }",
];
/// `S` stands for a statement.
const COMPOUND: &[&str] = &[
    "{ S; } && { S; }",
    "{ S; } || { S; }",
    "! { S; }",
    "( S; S )",
    "{ S; } | cat",
    "{ S; } 2>&1",
    "{ S; } > /dev/null",
    "a=$( S )",
    "if S; then S; else S; fi",
    "for i in W W; do S; done",
    "for i in 1 2 3; do [ $i = 2 ] && break; S; done",
    "case W in a*) S;; *) S;; esac",
    "g() { local a=W; S; return N; }; g",
];
const WORDS: &[&str] = &[
    "abc",
    "\"two  words\"",
    "\"$a\"",
    "$a",
    "${a:-none}",
    "${#b}",
    "\"${list[@]}\"",
    "{1..3}",
    "f*",
    "$((6 * 7))",
    "\"$(echo in)\"",
    "é€😀",
    "\\$",
    "\"!\"",
    "%s",
    "-n",
    "\"\"",
    "\\\\n",
    "$LINENO",
];

fn statement(rng: &mut Rng, depth: u8) -> String {
    let choices = match rng.u8(..10) {
        0 => RARE,
        1..=4 if depth > 0 => COMPOUND,
        _ => SIMPLE,
    };
    let template: Vec<char> = rng.choice(choices).unwrap().chars().collect();
    let alone = |i: usize| {
        let is_letter = |i: usize| template.get(i).is_some_and(char::is_ascii_alphabetic);
        !is_letter(i.wrapping_sub(1)) && !is_letter(i + 1)
    };
    let expand = |(i, &character): (usize, &char)| match character {
        'W' if alone(i) => (*rng.choice(WORDS).unwrap()).to_owned(),
        'N' if alone(i) => rng.u8(..10).to_string(),
        'S' if alone(i) => statement(rng, depth - 1),
        other => other.to_string(),
    };
    template.iter().enumerate().map(expand).collect()
}

fn script(rng: &mut Rng, number: u64) -> String {
    let mut script = format!("mkdir /tmp/{number}; cd /tmp/{number}; f() {{ echo \"f $a\"; }}");
    for _ in 0..rng.u8(1..8) {
        script += rng.choice(["\n", "; ", "\n\n"]).unwrap();
        script += &statement(rng, 2);
    }
    script
}

/// Standard output, standard error and exit code, as text.
fn in_plain_bash(scripts: &[String]) -> Vec<[String; 3]> {
    let folder = tempfile::tempdir().unwrap();
    let all = folder.path().join("scripts");
    std::fs::write(&all, scripts.join("\0") + "\0").unwrap();
    let each = r#"while IFS= read -r -d '' script; do
        bash -c "$script" </dev/null >/tmp/out 2>/tmp/err; code=$?
        echo "$(base64 -w0 /tmp/out),$(base64 -w0 /tmp/err),$(printf $code | base64)"
    done"#;
    let mut docker: Command = isolated("docker");
    docker.args(["run", "--rm", "--interactive", "--name", &unique_name(), "--network=none"]);
    docker.args(["--memory=256m", "--pids-limit=128", "--user=1000", "--env=LANG=C.UTF-8"]);
    docker.args(["--pull=never", "berth-base", "bash", "-c", each]);
    docker.stdin(std::fs::File::open(all).unwrap());
    let text = |field| {
        let bytes = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, field).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let fields = |line: &str| {
        line.split(',').map(str::to_owned).map(text).collect::<Vec<_>>().try_into().unwrap()
    };
    run(&mut docker).lines().map(fields).collect()
}

#[tokio::test]
async fn generated_scripts_behave_as_in_plain_bash() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(setting("BERTH_TEST_SEED", 1));
    let scripts: Vec<_> =
        (0..setting("BERTH_TEST_SCRIPTS", 150)).map(|n| script(&mut rng, n)).collect();
    let expected = in_plain_bash(&scripts);
    assert_eq!(expected.len(), scripts.len());

    let sandbox = Fixture::start().await;
    for (script, expected) in scripts.iter().zip(expected) {
        let got = sandbox.exec(request!(ExecRequest { command: script, restart: true })).await;
        assert_eq!([got.stdout, got.stderr, got.exit_code.to_string()], expected, "\n{script}\n");
    }
}
