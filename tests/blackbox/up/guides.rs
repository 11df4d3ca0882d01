//! Runs the commands of the two first guides as they are written, with a scripted model.

use std::fs;

use berth_tests::model::{Model, Reply};
use berth_tests::{Port, binary, isolated, repository, run};
use tempfile::TempDir;

use super::User;

/// Returns the user, and all that the commands printed.
async fn follow(guide: &str, replies: impl IntoIterator<Item = Reply>) -> (User, String) {
    let page = fs::read_to_string(repository().join("docs/guides").join(guide)).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let blocks = Vec::from_iter(blocks);
    // The first block installs the binaries, which the test already has.
    assert!(blocks[0].ends_with("\nberth up\n"), "{blocks:?}");
    let model = Model::replies(replies).await;
    let user = User { home: TempDir::new().unwrap(), port: Port::reserve(), model };
    let mut up = user.up().await;

    let clone = TempDir::new().unwrap();
    run(isolated("cp").arg("-r").arg(repository().join("examples")).arg(clone.path()));
    let mut shell = isolated("bash");
    let script = format!("exec 2>&1; PATH=$0:$PATH\n{}", blocks[1..].concat());
    shell.args(["-eo", "pipefail", "-c", &script]).arg(binary("berth").parent().unwrap());
    shell.current_dir(&clone).env("HOME", user.home.path());
    shell.env("BERTH_SERVER", format!("http://{}", user.port.address()));
    let output = tokio::process::Command::from(shell).output().await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}");
    assert!(up.terminate().await.success());
    (user, printed)
}

#[tokio::test]
async fn a_failing_repository_is_fixed_and_its_patch_makes_the_tests_pass_at_home() {
    let fix = "s/return .*/return [share + (n < cents % people) for n in range(people)]/";
    let replies = [
        Reply::bash("python3 -m pytest -q"),
        Reply::bash(format!("sed -i '{fix}' bills.py && git add . && git commit -qm Fix")),
        Reply::text("The remainder was dropped."),
    ];
    let (_user, printed) = follow("fix-a-repository.md", replies).await;
    for part in ["1 failed, 1 passed", "-    return [share] * people\n", "Ran 2 tests"] {
        assert!(printed.contains(part), "no {part:?} in {printed}");
    }
    assert_eq!(printed.matches("diff --git").count(), 1, "{printed}");
}

const ANALYSIS: &str = r#"
import pandas as pd
orders = pd.read_excel("sales.xlsx", header=2).drop_duplicates()
orders["Region"] = orders["Region"].str.strip().str.title()
orders["Amount"] = orders["Amount"].astype(str).str.replace(r"[$,]", "", regex=True).astype(float)
months = orders.pivot_table("Amount", orders["Date"].dt.month, "Region", "sum")
months.plot().figure.savefig("revenue.png")
print(len(orders), "orders, most from", months.sum().idxmax())
"#;

#[tokio::test]
async fn a_spreadsheet_is_charted_and_a_follow_up_replaces_the_chart() {
    let bars = "months.plot.bar().figure.savefig('revenue.png'); orders.to_excel('clean.xlsx')";
    let replies =
        [Reply::python(ANALYSIS), Reply::text("North."), Reply::python(bars), Reply::text("Done.")];
    let (user, printed) = follow("spreadsheet.md", replies).await;
    let out = user.home.path().join("sales");
    let chart = out.join("revenue.png");
    for part in [
        "72 orders, most from North",
        &format!("[wrote {}]", chart.display()),
        &format!("[updated {}]", chart.display()),
        "\nclean.xlsx\nrevenue.png\n",
    ] {
        assert!(printed.contains(part), "no {part:?} in {printed}");
    }
    assert!(fs::read(chart).unwrap().starts_with(b"\x89PNG"));
    assert!(fs::read(out.join("clean.xlsx")).unwrap().starts_with(b"PK"));
}
