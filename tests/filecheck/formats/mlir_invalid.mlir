// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{there is no op pd_op.tahn}}
%0 = pd_op.tahn(%x) : tensor<4xf32>

// -----

// expected-error @below {{is not an op name of the form dialect.op}}
"tanh"() : () -> ()

// -----

// expected-error @below {{%y is used before its definition}}
%0 = pd_op.tanh(%y) : tensor<4xf32>

// -----

// expected-error @below {{%y is used before its definition}}
%0 = "pd_op.tanh"(%y) : (tensor<4xf32>) -> tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{already defined}}
%x = pd_op.data() {name = "x"} : tensor<4xf32>

// -----

// expected-error @below {{2 to bind}}
%a, %b = pd_op.data() {name = "x"} : tensor<4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{expected an op or an alias}}
]

// -----

"mine.loop"() ({
^a:
// expected-error @below {{cannot branch to a block}}
  "mine.jump"() [^a] : () -> ()
}) : () -> ()

// -----

// expected-error @below {{is not a tensor type of Paddle's}}
%x = pd_op.data() {name = "x"} : tensor<4xindex>

// -----

func.func @a() {
  func.return
}
// expected-error @below {{two functions are called @a}}
func.func @a() {
  func.return
}

// -----

// expected-error @below {{one block that ends in func.return}}
func.func private @main(tensor<4xf32>)

// -----

// expected-error @below {{two arguments are called 'x'}}
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32> {pir.name = "x"}) {
  func.return
}
