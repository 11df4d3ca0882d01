//! The scripted model as a program, for `deploy/quickstart` and for trying a deployment.
//!
//! It plays the demo, and runs a task that starts with `$ ` in the shell or with `>>> ` in Python.
//! Its text is fixed, but every figure in it comes from a tool's result.

use std::net::SocketAddr;

use berth_tests::model::{Message, Model, Reply, Request};
use clap::Parser;

const TASK: &str = include_str!("task.txt");

const FIRST_TRY: &str = r#"import csv
orders = list(csv.DictReader(open("orders.csv")))
print(sum(float(order["amount"]) for order in orders))"#;

const SECOND_TRY: &str = r#"from collections import Counter
from decimal import Decimal
priced = [order for order in orders if order["amount"]]
revenue = Counter()
for order in priced:
    revenue[order["region"]] += Decimal(order["amount"].replace(",", ""))
for region, total in revenue.most_common():
    print(region, total)
print(len(orders) - len(priced), "of", len(orders), "orders have no amount")"#;

const HELP: &str = "I am a script, not a model. I can run a task that starts with `$ ` in the \
                    shell, or with `>>> ` in Python. Anything else needs a real model: see \
                    docs/guides/models.md.";

/// Serves the scripted model, and prints the variables that point Berth at it.
#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() {
    let model = Model::start_at(Arguments::parse().listen, script).await;
    model.stop_recording();
    for (name, value) in model.env() {
        println!("{name}={value}");
    }
    println!("listening on {}", model.address());
    std::future::pending::<()>().await;
}

fn script(request: &Request) -> Reply {
    let is_task = |message: &Message| matches!(message, Message::User(_));
    let turn = request.messages.rsplit(is_task).next().unwrap_or_default();
    let step = turn.iter().filter(|message| matches!(message, Message::Result(_))).count();
    // Berth's own notices are in brackets, and `berth run` adds a line for its attachments.
    let task =
        request.user_texts().into_iter().rfind(|text| !text.starts_with('[')).unwrap_or_default();
    let task = task.split("\n\nAttached in ").next().unwrap_or_default();
    if task.contains(TASK.trim()) {
        return demo(step, request.last_result().unwrap_or_default());
    }
    match (request.last_result(), task.strip_prefix("$ "), task.strip_prefix(">>> ")) {
        (Some(result), ..) => Reply::text(result),
        (None, Some(command), _) => Reply::bash(command),
        (None, _, Some(code)) => Reply::python(code),
        (None, None, None) => Reply::text(HELP),
    }
}

fn demo(step: usize, result: &str) -> Reply {
    match step {
        0 => Reply::text("I will look at the file first.").and_bash("head -n 4 orders.csv"),
        1 => Reply::text("One order a row. First, the total.").and_python(FIRST_TRY),
        2 if result.contains("ValueError") => Reply::text(
            "Some amounts have a thousands separator. I will strip it, and allow for blanks too.",
        )
        .and_python(SECOND_TRY),
        _ => report(result).map_or_else(
            || Reply::error(400, format!("the demo did not expect this result: {result}")),
            Reply::text,
        ),
    }
}

fn report(result: &str) -> Option<String> {
    let (table, blanks) = result.trim().rsplit_once('\n')?;
    let mut regions = table.lines().filter_map(|line| line.split_once(' '));
    let ((first, most), (second, next)) = (regions.next()?, regions.next()?);
    blanks.ends_with("no amount").then(|| {
        format!(
            "The {first} region brings in the most: {most}, ahead of {second} with {next}. \
             {blanks} and were left out."
        )
    })
}
