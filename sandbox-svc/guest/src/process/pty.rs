//! Pseudo-terminals for the user's programs.

#![allow(unsafe_code, reason = "ioctls, and a step between fork and exec")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use berth_wire::message::Size;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::unix::AsyncFd;

use crate::account::Account;

pub const DEFAULT_TERM: &str = "xterm-256color";

pub struct Pty {
    /// Does not block.
    pub master: File,
    /// While this is open, reading the master never fails for lack of a program.
    pub slave: File,
}

impl Pty {
    /// Makes a new terminal the command's standard streams and its controlling terminal. The
    /// command must start a Unix session of its own.
    pub fn attach(command: &mut Command, account: &Account, size: Size) -> io::Result<Self> {
        // Root can replace `/dev/ptmx`, but nothing in the mount at `/dev/pts`.
        let master = open("/dev/pts/ptmx", libc::O_NONBLOCK)?;
        let mut number: libc::c_uint = 0;
        // SAFETY: the descriptor is open, and `number` is valid for the call to write to.
        unsafe {
            Errno::result(libc::unlockpt(master.as_raw_fd()))?;
            Errno::result(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTN, &mut number))?;
        }
        let slave = open(&format!("/dev/pts/{number}"), 0)?;
        fchown(&slave, Some(account.uid), None)?;
        erase_whole_characters(&slave)?;
        resize(&master, size);
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave.try_clone()?);
        // SAFETY: the closure makes one system call, which touches no memory.
        unsafe {
            command.pre_exec(|| Ok(Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?))
        };
        Ok(Self { master, slave })
    }
}

pub fn register(master: File) -> io::Result<AsyncFd<File>> {
    // SAFETY: a `File` owns its descriptor, which stays the same and open until it is dropped.
    Ok(unsafe { AsyncFd::register(master) }?)
}

fn open(path: &str, flags: libc::c_int) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NOCTTY | flags).open(path)
}

/// Without this, Backspace in a line of input removes one byte of a UTF-8 character.
fn erase_whole_characters(slave: &File) -> io::Result<()> {
    // SAFETY: `termios` is plain numbers, and is valid for both calls.
    unsafe {
        let mut settings: libc::termios = std::mem::zeroed();
        Errno::result(libc::tcgetattr(slave.as_raw_fd(), &mut settings))?;
        settings.c_iflag |= libc::IUTF8;
        Errno::result(libc::tcsetattr(slave.as_raw_fd(), libc::TCSANOW, &settings))?;
    }
    Ok(())
}

/// The kernel signals the program in the foreground if the size has changed.
pub fn resize(master: &File, Size { rows, columns }: Size) {
    let [ws_row, ws_col] = [rows, columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call only reads `size`.
    unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
}

/// Asks the program in the foreground to draw its screen again.
pub fn request_redraw(master: &File) {
    // SAFETY: the call takes an integer and touches no memory.
    let group = unsafe { libc::tcgetpgrp(master.as_raw_fd()) };
    if group > 1 {
        let _ = killpg(Pid::from_raw(group), Signal::SIGWINCH);
    }
}
