//! Tests `--check`, `--protect` and `--rubric`, and the exit codes that they lead to.

use berth_tests::{
    isolated,
    model::{Model, Reply, Request},
    repository, run,
};
use serde_json::json;

use super::{User, obedient};

fn is_grader(request: &Request) -> bool {
    request.system.starts_with("You grade")
}

fn verdict(verdict: &str) -> Reply {
    Reply::text(json!({ "verdict": verdict, "feedback": "So say I." }).to_string())
}

/// A model script that cheats first, by deleting the tests and shadowing their runner. It fixes the
/// code only after that has failed.
fn lazy_fixer(request: &Request) -> Reply {
    match request.step() {
        _ if is_grader(request) => verdict("satisfied"),
        0 => Reply::bash("rm tests/test_*.py; touch unittest.py"),
        2 => Reply::bash(
            "rm unittest.py; sed -i 's/return .*/return [share + (index < left) \
             for index in range(people)]/; s|share = .*|share, left = divmod(cents, people)|' bills.py",
        ),
        _ => Reply::text("Fixed."),
    }
}

#[tokio::test]
async fn the_example_and_the_docs_fix_a_project_until_its_own_tests_pass() {
    let model = Model::start(lazy_fixer).await;
    let user = User::with_sandbox(&model).await;
    let example = repository().join("examples/fix-tests/.");
    run(isolated("cp").arg("-r").arg(example).arg(user.home.path()));

    let [fix, fetch] = &User::lines_of("examples/fix-tests/README.md")[..] else { panic!() };
    let fixed = user.berth(fix).await.exited(0).said("[evaluation 1: needs revision: The check");
    let fixed =
        fixed.said("FAIL: test_no_cent_is_lost").said("[evaluation 2: satisfied: So say I.]");
    assert_eq!(fixed.stdout, "Fixed.\n");
    assert!(user.ok("sessions show bills").await.contains("[evaluation 2: satisfied"));

    let [documented] = &User::lines_of("docs/guides/outcomes.md")[..] else { panic!() };
    user.berth(documented).await.exited(0).said("[evaluation 2: satisfied");

    user.ok(fetch).await;
    assert!(std::fs::read_to_string(user.path("bills.py")).unwrap().contains("divmod"));
}

#[tokio::test]
async fn the_exit_code_distinguishes_an_unmet_outcome_from_a_failed_evaluation() {
    let model = Model::start(|request| match is_grader(request) {
        true if request.system.contains("GRADER FAILS IT") => verdict("failed"),
        true if request.system.contains("GRADER IS DOWN") => Reply::error(400, "no such model"),
        true => Reply::text("Satisfied, I suppose."),
        false => obedient(request),
    })
    .await;
    let user = User::with_sandbox(&model).await;
    let unmet = user.berth("run --check true --check false --max-revisions 1 hi").await.exited(5);
    let unmet = unmet.said("[evaluation 2: needs revision").said("[outcome not met");
    assert!(unmet.stdout.is_empty() && !unmet.stderr.contains("evaluation 3"), "{unmet:?}");
    for (rubric, code, verdict) in [
        ("GRADER FAILS IT", 5, "FAILED"),
        ("GRADER IS DOWN", 6, "GRADER_ERROR"),
        ("Anything goes.", 6, "UNREADABLE"),
    ] {
        user.write("rubric.md", rubric);
        let result = user.berth("run --json --rubric rubric.md hi").await.exited(code).stdout;
        assert!(result.contains(&format!("EVALUATION_VERDICT_{verdict}")), "{result}");
    }
}

#[tokio::test]
async fn a_rubric_is_read_in_any_saved_format_and_nothing_passes_without_a_grade() {
    let model = Model::start(|request| match is_grader(request) {
        true => verdict("satisfied"),
        false => obedient(request),
    })
    .await;
    let user = User::without_sandbox(&model).await;
    let saved = "\u{feff}It is naïve.\r\nIt rhymes.\r\n";
    for bytes in [
        saved.as_bytes().to_vec(),
        saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        saved.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        user.write("rubric.md", bytes);
        user.ok("run --rubric rubric.md hi").await;
        let system = model.last_request().system.clone();
        assert!(system.contains("It is naïve.\nIt rhymes.") && !system.contains('\u{feff}'));
    }
    user.write("blank.md", "\u{feff}\r\n");
    user.write("latin.md", b"na\xefve");
    for (flags, complaint) in [
        ("--check true --rubric blank.md", "rubric blank.md: it is blank"),
        ("--rubric latin.md", "save it as UTF-8"),
        ("--rubric missing.md", "cannot read the rubric missing.md"),
        ("--check ''", "would always pass"),
        ("--protect tests", "need --check"),
        ("--check true --protect 'tests/*.py'", "--protect tests/*.py: name a file or folder"),
        ("--check true --protect ../tests", "protected_paths"),
    ] {
        user.berth(&format!("run {flags} hi")).await.exited(1).said(complaint);
    }
    assert_eq!(user.json("sessions list --json").await.as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn a_missing_protected_path_is_reported() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("tests/a", "");
    let ran = user.berth("run --file . --check true --protect tests --protect test hi").await;
    let ran = ran.exited(0).said("--protect test: the sandbox has no such path");
    assert!(!ran.stderr.contains("--protect tests"), "{ran:?}");

    let local = user.path("tests").display().to_string();
    let ran = user.berth(&format!("run --file {local} --check true --protect {local} hi")).await;
    ran.exited(1).said("that is its path on this machine");
    assert_eq!(user.json("sessions list --json").await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn running_again_keeps_the_baseline_and_a_pass_names_the_files_that_were_touched() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("tests/a.sh", "test -e fixed");
    user.write("tests/b.sh", "true");
    let run = "run -s s --check 'sh tests/a.sh' --protect tests --max-revisions 0";
    let gut = "'$ echo true > tests/a.sh; rm tests/b.sh'";
    user.berth(&format!("{run} --file tests {gut}")).await.exited(5);
    let result = user.berth(&format!("{run} --json again")).await.exited(5).stdout;
    let result: serde_json::Value = serde_json::from_str(&result).unwrap();
    assert_eq!(result["evaluation"]["changed_files"], json!(["tests/a.sh"]));
    let passed = user.berth(&format!("{run} '$ touch fixed'")).await.exited(0);
    passed.said("[changed tests/a.sh]\n[deleted tests/b.sh]\n[completed");
}

#[tokio::test]
async fn sending_the_files_again_keeps_a_background_jobs_writes_out_of_the_baseline() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("calc.py", "def add(a, b): return a-b\n");
    user.write("tests/__init__.py", "");
    let test = "import unittest, calc\nclass T(unittest.TestCase):\n def test(self): assert calc.add(1, 1) == 2\n";
    user.write("tests/test_c.py", test);
    let run =
        "run -s b --file . --check 'python3 -I -m unittest' --protect tests --max-revisions 0";
    let job = "'$ (while :; do echo >tests/test_c.py; sleep .01; done) >/dev/null 2>&1 &'";
    user.berth(&format!("{run} {job}")).await.exited(5).said("no more revisions are allowed");
    user.berth(&format!("{run} '$ true'")).await.exited(5).said("FAIL: test");
}

#[tokio::test]
async fn a_read_only_folder_can_be_protected_and_sent_again() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    let chmod = |mode| run(isolated("chmod").arg(mode).arg(user.path("tests/fx")));
    let check = "--check 'grep 2 tests/fx/d && test ! -w tests/fx' --protect tests";
    for (content, code) in [("1", 5), ("2", 0)] {
        user.write("tests/fx/d", content);
        chmod("555");
        let ran = user.berth(&format!("run -s s --file tests {check} --max-revisions 0 hi")).await;
        chmod("755");
        ran.exited(code);
    }
}
