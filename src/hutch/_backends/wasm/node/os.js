const { env } = host.settings;
return {
  EOL: "\n",
  platform: () => "wasi",
  arch: () => "wasm32",
  tmpdir: () => env.TMPDIR ?? "/tmp",
  homedir: () => env.HOME,
};
