// Generated from the rule adam_amsgrad. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b11111;  // param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kWrites = 0b11101;  // param, exp_avg, exp_avg_sq, max_exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b10000;  // max_exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 5;

  struct Coefficients {
    float grad_factor_;
    float l2_;
    bool has_l2_;
    float shrink_;
    float beta1_;
    float gain_;
    float beta2_;
    float square_gain_;
    float step_size_;
    float inverse_root_;
    float eps_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double bias_correction_ = tensor.option(4);
    const double beta1_ = tensor.option(5);
    const double step_ = tensor.step();
    const double c1_ = select(bias_correction_ != 0.0, 1.0 - powi(beta1_, step_), 1.0);
    const double beta2_ = tensor.option(6);
    const double c2_ = select(bias_correction_ != 0.0, 1.0 - powi(beta2_, step_), 1.0);
    const double lr_ = tensor.option(7);
    const double step_size_ = lr_ / c1_;
    const double decoupled_weight_decay_ = tensor.option(8);
    const double weight_decay_ = tensor.option(9);
    const double l2_ = select(decoupled_weight_decay_ != 0.0, 0.0, weight_decay_);
    const double shrink_ = select(decoupled_weight_decay_ != 0.0, 1.0 - lr_ * weight_decay_, 1.0);
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double padded_norm_ = grad_norm_ + 1e-06;
    const double clip_ = select(max_grad_norm_ != 0.0, select(padded_norm_ <= max_grad_norm_, 1.0, select(max_grad_norm_ < padded_norm_, max_grad_norm_ / padded_norm_, 0.0)), 1.0);
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double padded_norm_2_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_2_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_2_, max_tensor_grad_norm_ / padded_norm_2_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    const double gain_ = 1.0 - beta1_;
    const double square_gain_ = 1.0 - beta2_;
    const double eps_ = tensor.option(10);
    const double inverse_root_ = 1.0 / root(c2_);
    k.grad_factor_ = float(grad_factor_);
    k.l2_ = float(l2_);
    k.has_l2_ = l2_ != 0.0;
    k.shrink_ = float(shrink_);
    k.beta1_ = float(beta1_);
    k.gain_ = float(gain_);
    k.beta2_ = float(beta2_);
    k.square_gain_ = float(square_gain_);
    k.step_size_ = float(step_size_);
    k.inverse_root_ = float(inverse_root_);
    k.eps_ = float(eps_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats param_ = x[0];
    const Floats g_ = select(k.has_l2_, scaled_grad_ + k.l2_ * param_, scaled_grad_);
    const Floats param_2_ = k.shrink_ * param_;
    const Floats exp_avg_ = x[2];
    const Floats new_exp_avg_ = k.beta1_ * exp_avg_ + k.gain_ * g_;
    const Floats exp_avg_sq_ = x[3];
    const Floats new_exp_avg_sq_ = k.beta2_ * exp_avg_sq_ + k.square_gain_ * g_ * g_;
    const Floats max_exp_avg_sq_ = x[4];
    const Floats new_max_exp_avg_sq_ = select((new_exp_avg_sq_ < max_exp_avg_sq_) || (max_exp_avg_sq_ != max_exp_avg_sq_), max_exp_avg_sq_, new_exp_avg_sq_);
    const Floats new_param_ = param_2_ - k.step_size_ * new_exp_avg_ / (root(new_max_exp_avg_sq_) * k.inverse_root_ + k.eps_);
    x[0] = new_param_;
    x[2] = new_exp_avg_;
    x[3] = new_exp_avg_sq_;
    x[4] = new_max_exp_avg_sq_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_adam_amsgrad_per_tensor_0, fusedopt_adam_amsgrad_elementwise_0)

}  // namespace fusedopt
