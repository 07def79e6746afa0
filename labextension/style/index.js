import './dashboard.css';
import './sidebar.css';
