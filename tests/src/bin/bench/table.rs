//! Prints results as Markdown tables.

use std::time::Duration;

pub fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn row(name: &str, cells: &[String]) {
    println!("| {name} | {} |", cells.join(" | "));
}

/// A row of the median and the 99th percentile.
pub fn spread(name: &str, times: &[Duration]) {
    row(name, &[50, 99].map(|share| millis(percentile(times, share))));
}

pub fn percentile(times: &[Duration], share: usize) -> Duration {
    let mut times = times.to_vec();
    times.sort();
    times[(times.len() * share).div_ceil(100) - 1]
}

pub fn millis(time: Duration) -> String {
    format!("{:.2} ms", time.as_secs_f64() * 1e3)
}
