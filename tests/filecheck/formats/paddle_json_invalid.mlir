// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{invalid JSON}}
{"program": [}

// -----

// expected-error @below {{is not a Paddle program}}
{"layers": 2}

// -----

// expected-error @below {{format version 9 is newer}}
{"base_code":{"version":9},"program":{"regions":[{"blocks":[{"args":[],"ops":[]}]}]}}

// -----

// expected-error @below {{value 7 is used before its definition}}
{"base_code":{"version":4},"program":{"regions":[{"blocks":[{"args":[],"ops":[{"#":"1.tanh","A":[],"I":[{"%":7}],"O":[{"%":1,"TT":{"#":"0.t_dtensor","D":[{"#":"0.t_f32"},[4]]}}]}]}]}]}}

// -----

// expected-error @below {{the element type 0.t_f8 is not supported}}
{"base_code":{"version":4},"program":{"regions":[{"blocks":[{"args":[],"ops":[{"#":"1.tanh","A":[],"I":[],"O":[{"%":1,"TT":{"#":"0.t_dtensor","D":[{"#":"0.t_f8"},[4]]}}]}]}]}]}}

// -----

// expected-error @below {{expected a list of integers}}
{"base_code":{"version":4},"program":{"regions":[{"blocks":[{"args":[],"ops":[{"#":"1.tanh","A":[],"I":[],"O":[{"%":1,"TT":{"#":"0.t_dtensor","D":[{"#":"0.t_f32"},["4"]]}}]}]}]}]}}

// -----

// expected-error @below {{malformed Paddle JSON: 'O' is missing}}
{"base_code":{"version":4},"program":{"regions":[{"blocks":[{"args":[],"ops":[{"#":"1.tanh","A":[]}]}]}]}}

// -----

// expected-error @below {{the top block has arguments without names}}
{"base_code":{"version":4},"program":{"regions":[{"blocks":[{"args":[{"#":-1,"TT":{"#":"0.t_dtensor","D":[{"#":"0.t_f32"},[4]]}}],"ops":[]}]}]}}
