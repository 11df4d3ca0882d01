//! The `web_fetch` tool. It returns HTML as readable text, other text unchanged, or an image.

use std::sync::LazyLock;

use berth_api::sandbox::v1::Network;
use berth_machine::ToolOutput;
use encoding_rs::{Encoding, UTF_8};
use regex::bytes::Regex;
use url::Url;

use super::client::{Fetched, MAX_BODY_BYTES};
use super::{Failure, Web, WebError, html};
use crate::effects::images;
use crate::ids::SessionKey;

/// How far into a page to look for a `<meta>` charset.
const HEAD_BYTES: usize = 4 << 10;

pub async fn fetch(
    web: &Web,
    session: &SessionKey,
    network: &Network,
    address: &str,
) -> Result<ToolOutput, Failure> {
    let requested =
        Url::parse(address).map_err(|error| Failure::Unsent(WebError::InvalidUrl(error)))?;
    let Fetched { url, status, content_type, body, is_truncated } =
        web.fetcher.get(network, requested.clone()).await?;
    if status.is_success() && images::is_image(&body) {
        return match web.images.save(session, body, 0).await {
            Ok(image) => Ok(ToolOutput {
                images: vec![image],
                ..ToolOutput::ok(format!("The image {url}."))
            }),
            Err(error) => Err(Failure::Answered(WebError::Image { url: url.into(), error })),
        };
    }
    let is_html = content_type.starts_with("text/html") || content_type.contains("/xhtml");
    let mut text = decode(&content_type, &body, is_html);
    if text.contains('\0') || text.starts_with("%PDF-") {
        return Err(Failure::Answered(WebError::NotText { url: url.into(), status, content_type }));
    }
    if is_html {
        let Some(rendered) = html::to_text(text).await else {
            return Err(Failure::Answered(WebError::TooComplex(url.into())));
        };
        text = rendered;
        // The page's links are relative to its final URL. Other text gets no such line, so that a
        // cell can parse it.
        if url != requested {
            text.insert_str(0, &format!("[Redirected to {url}]\n"));
        }
    }
    if text.trim().is_empty() {
        text = "[The page has no text.]".into();
    }
    if is_truncated {
        text += &format!("\n[Only the first {} MiB were read.]", MAX_BODY_BYTES >> 20);
    }
    Ok(if status.is_success() {
        ToolOutput::ok(text)
    } else {
        ToolOutput::error(format!("HTTP {status} from {url}\n{text}"))
    })
}

/// Decodes with the charset in the header, else the one in `<meta>`, else UTF-8. `encoding_rs` lets
/// a byte order mark override that choice.
fn decode(content_type: &str, body: &[u8], is_html: bool) -> String {
    static CHARSET: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?i-u)(?:^[^<]*|<meta[^>]*)charset\s*=\s*["']?([\w-]+)"#)
            .expect("a valid pattern")
    });
    let declared = |text: &[u8]| Encoding::for_label(&CHARSET.captures(text)?[1]);
    let head = if is_html { &body[..body.len().min(HEAD_BYTES)] } else { &[] };
    // A page whose `<meta>` is readable as ASCII is not UTF-16, even if it says so.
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
