//! Renders HTML as text. Pages are untrusted, so the time and memory spent on one are bounded.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use html2text::{Element, Handle};
use tokio::sync::Semaphore;

const WIDTH: usize = 200;
const MAX_PARSE_TIME: Duration = Duration::from_secs(10);
const MAX_DEPTH: usize = 512;
const MAX_NODES: usize = 500_000;
/// Laying out a table takes memory for every cell, including empty ones.
const MAX_TABLE_AREA: usize = 10_000_000;

static RENDERERS: Semaphore = Semaphore::const_new(4);

/// `None` if the page exceeds the limits.
pub async fn to_text(html: String) -> Option<String> {
    let permit = RENDERERS.acquire().await;
    let rendering = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        render(&html)
    });
    rendering.await.ok().flatten()
}

fn render(html: &str) -> Option<String> {
    let config = html2text::config::plain().no_table_borders().no_link_wrapping();
    let source = Timed { rest: html.as_bytes(), deadline: Instant::now() + MAX_PARSE_TIME };
    let dom = config.parse_html(source).ok().filter(|dom| is_within_limits(&dom.document))?;
    let text = config.render_to_string(config.dom_to_render_tree(&dom).ok()?, WIDTH).ok()?;
    Some(Vec::from_iter(text.lines().map(str::trim_end)).join("\n"))
}

/// Input that fails after a deadline. Parsing is quadratic in depth, and this is the only way to
/// stop it.
struct Timed<'a> {
    rest: &'a [u8],
    deadline: Instant,
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.rest.read(buffer)
    }
}

fn is_within_limits(document: &Handle) -> bool {
    let (mut nodes, mut rows, mut widest, mut overhang) = (0, 0usize, 0usize, 0usize);
    let mut unvisited = vec![(document.clone(), 0)];
    while let Some((node, depth)) = unvisited.pop() {
        nodes += 1;
        if depth > MAX_DEPTH || nodes > MAX_NODES {
            return false;
        }
        let children = node.children.borrow();
        if matches!(&node.data, Element { name, .. } if &*name.local == "tr") {
            rows += 1;
            widest = widest.max(children.iter().map(|cell| span(cell, "colspan")).sum());
            let tall = children.iter().filter(|cell| span(cell, "rowspan") > 1);
            overhang += tall.map(|cell| span(cell, "colspan")).sum::<usize>();
        }
        unvisited.extend(children.iter().map(|child| (child.clone(), depth + 1)));
    }
    rows.saturating_mul(widest + overhang) <= MAX_TABLE_AREA
}

fn span(cell: &Handle, attribute: &str) -> usize {
    let Element { attrs, .. } = &cell.data else { return 0 };
    let attrs = attrs.borrow();
    let given = attrs.iter().find(|given| &*given.name.local == attribute);
    given.and_then(|given| given.value.parse().ok()).unwrap_or(1).clamp(1, MAX_TABLE_AREA + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_its_rows() {
        let text = render("<table><tr><th>Tea<th>Price<tr><td>Green<td>4</table>").unwrap();
        let rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        assert_eq!(Vec::from_iter(rows), [["Tea", "Price"], ["Green", "4"]]);
    }

    #[test]
    fn a_page_over_the_limits_is_refused() {
        for html in [
            "<div>".repeat(600),
            format!("<table><tr>{}{}", "<td>a".repeat(4_000), "<tr><td>a".repeat(4_000)),
            format!("<table>{}", "<tr><td rowspan=9999>a".repeat(4_000)),
            "<table><tr><td colspan=99999999999999>a<td>b".into(),
        ] {
            assert_eq!(render(&html), None, "{}", &html[..40]);
        }
        assert_eq!(render(&("<div>".repeat(500) + "deep")).unwrap(), "deep");
    }
}
