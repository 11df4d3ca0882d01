//! `web_fetch`: a page as readable text, other text as it is, or an image.

use std::sync::LazyLock;

use berth_api::sandbox::v1::Network;
use berth_machine::ToolOutput;
use encoding_rs::{Encoding, UTF_8};
use regex::bytes::Regex;
use url::Url;

use super::client::{Fetched, MAX_BODY_BYTES};
use super::{Failure, html};
use crate::runtime::Job;
use crate::tools::images;

/// How far into a page its own declaration of a character set is looked for.
const HEAD_BYTES: usize = 4 << 10;

pub async fn fetch(job: &Job, network: &Network, address: &str) -> Result<ToolOutput, Failure> {
    let asked = Url::parse(address).map_err(|error| {
        Failure::Unsent(format!("the url is not an address such as https://example.com: {error}"))
    })?;
    let Fetched { url, status, content_type, body, is_cut } =
        job.runtime.web.get(network, asked.clone()).await?;
    if status.is_success() && images::is_image(&body) {
        let kept = images::keep(job, body, 0).await;
        let image = kept.map_err(|problem| format!("{url} is not shown: {problem}"))?;
        return Ok(ToolOutput {
            images: vec![image],
            ..ToolOutput::ok(format!("The image {url}."))
        });
    }
    let is_html = content_type.starts_with("text/html") || content_type.contains("/xhtml");
    let mut text = decode(&content_type, &body, is_html);
    if text.contains('\0') || text.starts_with("%PDF-") {
        return Err(format!(
            "{url} is not text (HTTP {status}, {content_type:?}); download it with a command"
        )
        .into());
    }
    if is_html {
        text = html::to_text(text).await.map_err(|problem| format!("{url} {problem}"))?;
        // Its links are relative to this. Other text gets no preface, so that a cell can parse it.
        if url != asked {
            text.insert_str(0, &format!("[Redirected to {url}]\n"));
        }
    }
    if text.trim().is_empty() {
        text = "[The page has no text.]".into();
    }
    if is_cut {
        text += &format!("\n[Only the first {} MiB were read.]", MAX_BODY_BYTES >> 20);
    }
    Ok(if status.is_success() {
        ToolOutput::ok(text)
    } else {
        ToolOutput::error(format!("HTTP {status} from {url}\n{text}"))
    })
}

/// By its byte order mark, its header or its `<meta>`, in that order, and otherwise as UTF-8.
fn decode(content_type: &str, body: &[u8], is_html: bool) -> String {
    static CHARSET: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?i-u)(?:^[^<]*|<meta[^>]*)charset\s*=\s*["']?([\w-]+)"#)
            .expect("a valid pattern")
    });
    let declared = |text: &[u8]| Encoding::for_label(&CHARSET.captures(text)?[1]);
    let head = if is_html { &body[..body.len().min(HEAD_BYTES)] } else { &[] };
    // A page that could be read as ASCII is not in UTF-16, whatever it says.
    let own = || declared(head).map(Encoding::output_encoding);
    declared(content_type.as_bytes()).or_else(own).unwrap_or(UTF_8).decode(body).0.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_read_in_the_character_set_that_it_declares() {
        for (content_type, body) in [
            ("text/html", "café".as_bytes()),
            ("text/html; charset=\"iso-8859-1\"", b"<meta charset=utf-8>caf\xe9"),
            ("text/html", b"<html><META content='text/html; charset=latin1'>caf\xe9"),
            ("text/html", "<meta charset=utf-16>café".as_bytes()),
            ("text/html; charset=latin1", b"\xff\xfec\0a\0f\0\xe9\0"),
        ] {
            assert!(decode(content_type, body, true).ends_with("café"), "{content_type} {body:?}");
        }
    }
}
