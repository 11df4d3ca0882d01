//! One call that is attached to a terminal: it sends the output, and types what it receives.

use std::cell::Cell;
use std::io::Write;
use std::rc::Rc;

use berth_wire::message::{Attach, Fault, Keys, TerminalEvent, TerminalUpdate};
use berth_wire::{Receiver, Sender, Stream};
use prost::Message;
use tokio::io::Interest;

use super::{Offset, Terminal};
use crate::Guest;
use crate::process::pty;

struct Attachment {
    terminal: Rc<Terminal>,
    sent: Offset,
    /// Shared with the writer's other calls. `None` for a call that names no writer.
    typed: Option<Offset>,
}

pub async fn attach(guest: &'static Guest, request: Attach, stream: Stream) -> Result<(), Fault> {
    let Stream { sender, receiver } = stream;
    let terminal = guest.terminals.find_or_start(guest, &request).await?;
    let attachment = Attachment::new(terminal, &request)?;
    sender.send(&attachment.terminal.info()).await?;
    let typing = async {
        attachment.type_all(receiver).await?;
        sender.abandoned().await;
        Ok(())
    };
    tokio::select! {
        result = attachment.report(&sender) => result,
        result = typing => result,
        () = sender.abandoned() => Ok(()),
    }
}

impl Attachment {
    fn new(terminal: Rc<Terminal>, request: &Attach) -> Result<Self, Fault> {
        let mut state = terminal.state.borrow_mut();
        let (start, end) = (state.output.start(), state.output.end());
        if request.output_offset > end {
            let problem = format!("the terminal has written only {end} bytes");
            return Err(Fault::invalid("output_offset", problem));
        }
        if let Some(master) = &state.master {
            if let Some(size) = request.size {
                pty::resize(master.get_ref(), size);
            }
            if request.output_offset < start {
                pty::request_redraw(master.get_ref());
            }
        }
        let sent = Rc::new(Cell::new(request.output_offset));
        state.readers.push(sent.clone());
        let typed = (!request.writer_id.is_empty()).then(|| state.writer(&request.writer_id));
        drop(state);
        terminal.changed.notify_waiters();
        Ok(Self { terminal, sent, typed })
    }

    async fn report(&self, to: &Sender) -> Result<(), Fault> {
        let mut acknowledged = 0;
        loop {
            let next = self.terminal.wait_for(|state| {
                let typed = self.typed.as_ref().map_or(0, |typed| typed.get());
                if typed > acknowledged {
                    return Some(TerminalEvent::Typed(typed));
                }
                let output = state.output.chunk_from(self.sent.get()).map(TerminalEvent::Output);
                output.or(state.exit_code.map(TerminalEvent::Exited))
            });
            let event = next.await;
            to.send_bulk(&TerminalUpdate { event: Some(event.clone()) }.encode_to_vec()).await?;
            match event {
                TerminalEvent::Typed(typed) => acknowledged = typed,
                TerminalEvent::Output(chunk) => {
                    self.terminal.update(|_| self.sent.set(chunk.offset + chunk.data.len() as u64))
                }
                TerminalEvent::Exited(_) => return Ok(()),
            }
        }
    }

    /// Returns when the call has no more to send.
    async fn type_all(&self, mut from: Receiver) -> Result<(), Fault> {
        while let Some(message) = from.receive_bytes().await? {
            let keys = Keys::decode(message).map_err(|error| Fault::invalid("input", error))?;
            tokio::select! {
                biased;
                () = self.terminal.ended() => {}
                typed = self.type_keys(keys) => typed?,
            }
        }
        Ok(())
    }

    /// Skips what the writer has typed already, even through a call that is still attached.
    async fn type_keys(&self, Keys { data, offset, size }: Keys) -> Result<(), Fault> {
        let Some(master) = self.terminal.master() else { return Ok(()) };
        if let Some(size) = size {
            pty::resize(master.get_ref(), size);
        }
        let typed = self.typed.clone().unwrap_or_else(|| Rc::new(Cell::new(offset)));
        if !data.is_empty() && offset > typed.get() {
            let problem = format!("{offset} leaves a gap after the {} bytes so far", typed.get());
            return Err(Fault::invalid("input_offset", problem));
        }
        let rest = || data.get(typed.get().saturating_sub(offset) as usize..).unwrap_or_default();
        while !rest().is_empty() {
            let write = master.async_io(Interest::WRITABLE, |mut master| {
                let count = master.write(rest())?;
                self.terminal.update(|_| typed.set(typed.get() + count as u64));
                Ok(())
            });
            write.await.map_err(|error| Fault::io("cannot write to the terminal", &error))?;
        }
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.terminal.update(|state| state.readers.retain(|sent| !Rc::ptr_eq(sent, &self.sent)));
    }
}
