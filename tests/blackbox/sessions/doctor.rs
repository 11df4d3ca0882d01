//! Tests `berth doctor` on a working installation, and on one where everything is broken.

use berth_tests::model::Model;
use berth_tests::{Launch, Port, Service, command, unique_name};

use super::obey;

/// Runs the doctor, and returns whether it passed and its lines of output.
async fn doctor(model: &Model, key: &str, database: &str, sandbox: &str) -> (bool, Vec<String>) {
    let mut doctor = command("berth");
    doctor.args([
        "doctor",
        "--model=anthropic/scripted",
        "--database",
        database,
        "--sandbox",
        sandbox,
    ]);
    let output = doctor.envs(model.env()).env("ANTHROPIC_API_KEY", key).output().await.unwrap();
    let lines = String::from_utf8_lossy(&output.stdout).lines().map(Into::into).collect();
    (output.status.success(), lines)
}

#[track_caller]
fn assert_lines(lines: &[String], expected: &[(&str, &str)]) {
    let agrees = |(line, (start, part)): (&String, &(&str, &str))| {
        line.starts_with(start) && line.contains(part)
    };
    assert!(lines.len() == expected.len() && lines.iter().zip(expected).all(agrees), "{lines:#?}");
}

fn database_beside(node: &Service) -> String {
    format!("sqlite://{}/berth.db", node.data_dir().display())
}

#[tokio::test]
async fn the_doctor_checks_everything_and_leaves_nothing_behind() {
    let (model, node) = (Model::start(obey).await, Launch::sandbox().start().await);
    let (passed, lines) = doctor(&model, Model::KEY, &database_beside(&node), &node.url()).await;
    let expected = [
        ("ok    database", "SQLite"),
        ("ok    sandbox services", node.instance()),
        ("ok    image", "runs commands and Python"),
        ("ok    snapshot store", "read back"),
        ("set   provider anthropic: http://127.0.0.1", "with the key in ANTHROPIC_API_KEY"),
        ("set   provider openai:", "/v1/responses"),
        ("set   provider openai-chat:", "/v1/chat/completions"),
        ("unset providers", "bedrock (needs AWS_REGION)"),
        ("ok    model", "answers"),
    ];
    assert_lines(&lines, &expected);
    assert!(passed && node.containers().is_empty() && node.volumes().is_empty());
    assert!(super::snapshots(&node).await.is_empty());
}

#[tokio::test]
async fn the_doctor_says_how_to_fix_each_problem() {
    let (model, closed) = (Model::start(obey).await, Port::reserve());
    let database = format!("sqlite:///dev/null/{}", unique_name());
    let nowhere = format!("http://{}", closed.address());
    let (passed, lines) = doctor(&model, "sk-wrong-0123456789", &database, &nowhere).await;
    let expected = [
        ("FAIL  database", "--database"),
        ("FAIL  sandbox services", "start `berth-sandbox serve`"),
    ];
    assert_lines(&lines[..2], &expected);
    assert_lines(&lines[6..], &[("FAIL  model", "ANTHROPIC_API_KEY")]);
    assert!(!passed);
    model.take_rejections();

    let node = Launch::sandbox().start().await;
    let store = node.data_dir().join("snapshots");
    std::fs::rename(&store, node.data_dir().join("away")).unwrap();
    std::fs::write(store, "").unwrap();
    let (passed, lines) = doctor(&model, Model::KEY, &database_beside(&node), &node.url()).await;
    assert_lines(&lines[3..4], &[("FAIL  snapshot store", "--snapshot-store")]);
    assert!(!passed && node.containers().is_empty());

    let image = unique_name();
    let node = Launch::sandbox().flag("image", &image).start().await;
    let (passed, lines) = doctor(&model, Model::KEY, &database_beside(&node), &node.url()).await;
    assert_lines(&lines[2..3], &[("FAIL  image", &image)]);
    assert!(!passed);
}
