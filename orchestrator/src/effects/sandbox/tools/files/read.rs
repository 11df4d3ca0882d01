//! The `read` tool, which returns a text file with line numbers, or an image.

use berth_api::sandbox::v1::{ReadFileRequest, ReadFileResponse};
use berth_machine::ToolOutput;
use berth_machine::tools::files::Read;
use encoding_rs::UTF_8;

use super::Call;
use super::page::Page;
use crate::effects::images;
use crate::fleet::CallError;

/// How far into a file a range may reach.
const MAX_SCANNED_BYTES: i64 = 256 << 20;

pub async fn file(call: &Call<'_>, read: &Read) -> Result<ToolOutput, CallError> {
    let path = &read.file_path;
    let mut piece = fetch(call, path, 0).await?;
    if images::is_image(&piece.data) {
        return image(call, path, piece).await;
    }
    let is_for_cell = call.run.is_nested;
    let mut page = Page::new(read.lines.clone(), is_for_cell);
    let mut decoder = UTF_8.new_decoder();
    let (mut offset, mut is_malformed) = (0, false);
    loop {
        let is_first = offset == 0;
        offset += piece.data.len() as i64;
        let has_ended = offset >= piece.size_bytes || piece.data.is_empty();
        let capacity = decoder.max_utf8_buffer_length(piece.data.len());
        let mut text = String::with_capacity(capacity.unwrap_or_default());
        is_malformed |= decoder.decode_to_string(&piece.data, &mut text, has_ended).2;
        if is_first && berth_text::is_binary(text.as_bytes()) {
            return Ok(ToolOutput::error(format!(
                "{path} is not text ({} bytes): it is binary, or UTF-16 with no byte order mark. \
                 Inspect it with bash or python.",
                piece.size_bytes
            )));
        }
        // A cell may write back what it reads, so it gets either the exact bytes or an error.
        if is_for_cell && decoder.encoding() != UTF_8 {
            return Ok(ToolOutput::error(format!("{path} is UTF-16; read it with open().")));
        }
        page.feed(if is_for_cell { &piece.data[..] } else { text.as_bytes() }, has_ended);
        if has_ended || page.is_full() || offset >= MAX_SCANNED_BYTES {
            break;
        }
        piece = fetch(call, path, offset).await?;
    }

    let masked = page.masked(&call.job.secrets.mask);
    if is_for_cell {
        return Ok(match page.for_cell(&masked) {
            Ok((mut output, masked)) => {
                call.set_masked_text(&mut output, masked);
                output
            }
            Err(why) => ToolOutput::error(format!("{path} {why}; read it with open().")),
        });
    }
    let mut output = page.for_model(&masked, call.run.max_result_characters);
    if is_malformed {
        output.text += &format!(
            "[This file is not {}: \u{fffd} marks the bytes that are not. To see or change those, \
             open it in its own encoding with python or iconv.]",
            decoder.encoding().name()
        );
    }
    Ok(output)
}

async fn image(
    call: &Call<'_>,
    path: &str,
    mut piece: ReadFileResponse,
) -> Result<ToolOutput, CallError> {
    let mut data = Vec::new();
    loop {
        data.extend_from_slice(&piece.data);
        if piece.size_bytes > images::MAX_FILE_BYTES as i64 {
            return Ok(ToolOutput::error(format!(
                "{path} is not shown: it is over {} MiB; scale it down and read the copy.",
                images::MAX_FILE_BYTES >> 20
            )));
        }
        if piece.data.is_empty() || data.len() as i64 >= piece.size_bytes {
            break;
        }
        piece = fetch(call, path, data.len() as i64).await?;
    }
    let text = match images::size_if_scaled(&data) {
        Some((width, height)) => {
            format!("The image {path}, scaled to fit. The file has {width}×{height} pixels.")
        }
        None => format!("The image {path}."),
    };
    Ok(match call.tools.images.save(&call.job.session, data.into(), 0).await {
        Ok(image) => ToolOutput { images: vec![image], ..ToolOutput::ok(text) },
        Err(problem) => ToolOutput::error(format!("{path} is not shown: {problem}.")),
    })
}

async fn fetch(call: &Call<'_>, path: &str, offset: i64) -> Result<ReadFileResponse, CallError> {
    let request = ReadFileRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        path: path.into(),
        offset,
        limit: 0,
    };
    Ok(call
        .send(request, |mut client, request| async move { client.read_file(request).await })
        .await?
        .into_inner())
}
