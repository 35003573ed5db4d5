//! A plugin that behaves well in some functions and badly in the rest.

use extism_pdk::*;
use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

#[plugin_fn]
pub fn count_vowels(text: String) -> FnResult<String> {
    let count = text.chars().filter(|c| "aeiouAEIOU".contains(*c)).count();
    Ok(format!("{{\"count\": {count}}}"))
}

#[plugin_fn]
pub fn echo(input: Vec<u8>) -> FnResult<Vec<u8>> {
    Ok(input)
}

#[plugin_fn]
pub fn setting(key: String) -> FnResult<String> {
    Ok(config::get(key)?.unwrap_or("unset".into()))
}

/// How often it has been called, by a global's count and by a variable's.
#[plugin_fn]
pub fn calls() -> FnResult<String> {
    static GLOBAL: AtomicU32 = AtomicU32::new(0);
    let variable = var::get::<u32>("calls")?.unwrap_or(0) + 1;
    var::set("calls", variable)?;
    Ok(format!("{} {variable}", GLOBAL.fetch_add(1, Ordering::Relaxed) + 1))
}

#[plugin_fn]
pub fn refuse(message: String) -> FnResult<()> {
    Err(WithReturnCode::new(Error::msg(message), 7))
}

#[plugin_fn]
pub fn chat(message: String) -> FnResult<String> {
    info!("{}", message);
    Ok("done".into())
}

#[plugin_fn]
pub fn crash() -> FnResult<()> {
    panic!("on purpose")
}

#[plugin_fn]
pub fn spin() -> FnResult<()> {
    loop {
        black_box(());
    }
}

#[plugin_fn]
pub fn hold(mebibytes: String) -> FnResult<String> {
    let blocks: Vec<_> = (0..mebibytes.parse()?).map(|_| vec![1u8; 1 << 20]).collect();
    Ok(black_box(blocks).len().to_string())
}

#[plugin_fn]
pub fn fetch(url: String) -> FnResult<Vec<u8>> {
    Ok(http::request::<()>(&HttpRequest::new(url), None)?.body())
}
