//! Runs each case in `cases.toml` as a test of its own.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Deserialize;

use super::*;

/// Well under the 20 s for which the cases' background jobs would block a command.
const MARGIN: f64 = 12.0;

#[derive(Deserialize)]
struct Case {
    steps: Vec<Step>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Step {
    sh: Option<String>,
    py: Option<String>,
    timeout: Option<f64>,
    within: Option<f64>,
    exit_code: i32,
    timed_out: bool,
    truncated: bool,
    stdout: Option<String>,
    stderr: Option<String>,
    has: String,
    ends: String,
    result: Option<String>,
    error: Option<String>,
}

fn cases() -> BTreeMap<String, Case> {
    let cases: BTreeMap<String, Case> = toml::from_str(include_str!("cases.toml")).unwrap();
    cases.into_iter().map(|(name, case)| (name.replace('-', "_"), case)).collect()
}

async fn run_case(name: &str) {
    let sandbox = Fixture::start().await;
    for step in &cases()[name].steps {
        let (timeout, start) = (step.timeout.and_then(seconds), Instant::now());
        let (stdout, stderr, timed_out, truncated) = if let Some(command) = &step.sh {
            let got =
                sandbox.exec(request!(ExecRequest { command: command, timeout: timeout })).await;
            assert!(step.timed_out || got.exit_code == step.exit_code, "{step:?}: {got:?}");
            (got.stdout, got.stderr, got.timed_out, got.truncated)
        } else {
            let cell =
                request!(RunPythonRequest { code: step.py.clone().unwrap(), timeout: timeout });
            let got = sandbox.api().run_python(cell).await.unwrap().into_inner();
            assert_eq!(got.error.map(|error| error.name), step.error, "{step:?}");
            assert_eq!(got.result, step.result.clone().unwrap_or_default(), "{step:?}");
            (got.stdout, got.stderr, got.timed_out, got.truncated)
        };
        assert_eq!((timed_out, truncated), (step.timed_out, step.truncated), "{step:?}");
        for (got, expected) in [(&stdout, &step.stdout), (&stderr, &step.stderr)] {
            assert_eq!(got, expected.as_ref().unwrap_or(got), "{step:?}");
        }
        assert!(stdout.contains(&step.has) && stdout.ends_with(&step.ends), "{step:?}");
        let took = start.elapsed().as_secs_f64();
        assert!(step.within.is_none_or(|within| took < within + MARGIN), "{step:?} took {took} s");
    }
}

macro_rules! cases {
    ($($name:ident)*) => {
        $(#[tokio::test]
        async fn $name() {
            run_case(stringify!($name)).await;
        })*

        #[test]
        fn every_case_is_a_test() {
            let mut tested = vec![$(stringify!($name)),*];
            tested.sort_unstable();
            assert_eq!(cases().keys().collect::<Vec<_>>(), tested);
        }
    };
}

cases! {
    state_persists
    streams_and_exit_code
    blank_and_unterminated_lines
    here_document
    reads_stdin
    syntax_error
    strict_mode
    exit_with_a_live_job
    shell_killed
    background_job_holds_the_pipe
    timeout_kills_the_tree
    bytes_that_are_not_text
    character_split_in_time
    output_past_the_cap
    endless_output
    zombies
    out_of_memory
    python_state_and_value
    python_error_keeps_state
    python_timeout_keeps_state
    python_child_output
    python_reads_stdin
}
